"""Checks that an adapter fits a model. vLLM would silently pad, crop or skip one that does not."""

import itertools
from collections.abc import Callable
from typing import Any

from vllm.lora import layers
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.peft_helper import PEFTHelper

from rdmad._errors import InvalidArgumentError

# Takes the rows and the columns of B @ A, and returns whether they fit.
_Fit = Callable[[int, int], bool]


def check_config(what: str, config: dict[str, Any]) -> None:
    for key in ("rank_pattern", "alpha_pattern"):
        if config.get(key) and key not in PEFTHelper.__dataclass_fields__:
            raise InvalidArgumentError(
                f"{what} has a {key}, which this release of vLLM ignores; use a later one, or give "
                "every layer the same rank and alpha"
            )


def check_shapes(what: str, lora: Any, manager: Any) -> set[str]:
    """Checks an adapter before vLLM packs it. Returns its layers that this rank lacks.

    Args:
        manager: vLLM's `LoRAModelManager`.
    """
    strays = set(lora.loras)
    for name, layer in manager.modules.items():
        parts = manager.packed_modules.get(name, [])
        # PEFT names the first matrix of fused experts `base_layer`.
        named = [(name, None), (f"{name}.base_layer", None), *zip(parts, itertools.count())]
        for part, index in named:
            weights = manager._get_lora_layer_weights(lora, part)
            if weights is None:
                continue
            strays.discard(weights.module_name)
            shape = weights.lora_b.shape[-2], weights.lora_a.shape[-1]
            if not _fit_of(layer, index, len(parts))(*shape):
                raise InvalidArgumentError(
                    f"{what} adapts {weights.module_name!r} as a matrix of {shape}, which that "
                    "layer is not; push whole tensors, of an adapter for this model"
                )
    return strays


def _fit_of(layer: Any, index: int | None, count: int) -> _Fit:
    """Returns the test for a whole layer, or for part `index` of the `count` packed into it."""
    if isinstance(layer, layers.FusedMoEWithLoRA):
        config = layer.moe_config
        hidden = config.hidden_dim_unpadded
        inner = config.intermediate_size_per_partition_unpadded * config.tp_size
        ups = 2 if config.is_act_and_mul else 1
        if index is None:
            return lambda *shape: shape in ((ups * inner, hidden), (hidden, inner))
        is_down = index % (ups + 1) == 1  # Each expert has its gate, down and up, in that order.
        return lambda *shape: shape == ((hidden, inner) if is_down else (inner, hidden))
    # Trainers trim a vocabulary's padding.
    if isinstance(layer, layers.VocabParallelEmbeddingWithLoRA):
        return lambda rows, _: bool(rows == layer.base_layer.embedding_dim)
    if isinstance(layer, layers.LogitsProcessorWithLoRA):
        return lambda _, columns: bool(columns == layer.hidden_size)
    if isinstance(layer, BaseLinearLayerWithLoRA):
        outputs = _outputs_of(layer.base_layer)
        if index is None:
            heights = {sum(outputs)}
        elif count == len(outputs):
            heights = {outputs[index]}
        else:  # A part is several of the outputs.
            edges = itertools.accumulate(outputs, initial=0)
            heights = {end - start for start, end in itertools.combinations(edges, 2)}
        return lambda rows, columns: rows in heights and columns == layer.base_layer.input_size
    return lambda *_: True


def _outputs_of(linear: Any) -> list[int]:
    """Returns the output sizes as in a checkpoint. vLLM counts a KV head once for each holder."""
    query, *rest = getattr(linear, "output_sizes", None) or [linear.output_size]
    return [query, *(size // getattr(linear, "num_kv_head_replicas", 1) for size in rest)]
