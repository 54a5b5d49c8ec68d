"""A rank's parameters and buffers, under the names that they would have with no parallelism."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from rdmad._errors import InvalidArgumentError
from rdmad.megatron._stage import Stage

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

_LAYER = re.compile(r"^decoder\.layers\.(\d+)")
_EXPERT = re.compile(r"(\.experts\.(?:local_experts\.|linear_fc\d\.(?:weight|bias)))(\d+)")
_ALL_EXPERTS = re.compile(r"\.experts\.linear_fc\d\.(weight|bias)$")


class Weight(NamedTuple):
    """A parameter or a persistent buffer, or one expert's part of one.

    Attributes:
        name: Megatron's name, with layers and experts numbered through the whole model.
        tensor: This rank's part, under tensor parallelism.
        module: The module that owns the parameter or buffer.
        is_copy: Whether this is a later pipeline stage's copy of the embedding.
    """

    name: str
    tensor: Any
    module: Any
    is_copy: bool = False

    @property
    def expert(self) -> int | None:
        found = _EXPERT.search(self.name)
        return int(found[2]) if found else None


def weights_of(stage: Stage, leave_out: Sequence[str]) -> list[Weight]:
    """Lists the weights, in an order that is the same on each data-parallel replica."""
    weights: dict[str, Weight] = {}
    first_expert = stage.experts().start
    for model in stage.models:
        for local_name, tensor, module in _state(model):
            name = _with_global_layer(local_name, model)
            if any(fnmatchcase(name, pattern) for pattern in leave_out):
                continue
            if name == OUTPUT and model.share_embeddings_and_output_weights:
                name = EMBEDDING
            is_copy = name == EMBEDDING and not model.pre_process
            for part, values in _plain_parts(name, tensor):
                part = _with_global_expert(part, first_expert)
                if not (is_copy and part in weights):
                    weights[part] = Weight(part, values, module, is_copy)
    return list(weights.values())


def _state(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Avoids `state_dict`, which would make Transformer Engine pickle its FP8 statistics."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for leaf, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and leaf not in module._non_persistent_buffers_set:
                yield f"{prefix}.{leaf}".lstrip("."), tensor, module


def _with_global_layer(name: str, model: Any) -> str:
    layers = model.decoder.layers
    return _LAYER.sub(lambda at: f"decoder.layers.{layers[int(at[1])].layer_number - 1}", name)


def _with_global_expert(name: str, first: int) -> str:
    return _EXPERT.sub(lambda at: f"{at[1]}{first + int(at[2])}", name)


def _plain_parts(name: str, tensor: Any) -> list[tuple[str, Any]]:
    """Splits a tensor of several experts into `weight0`, `weight1` and so on."""
    if _ALL_EXPERTS.search(name):
        # Transformer Engine's GroupedTensor has no memory of its own.
        flat = getattr(tensor, "rowwise_data", None)
        if flat is not None and flat.dtype == tensor.dtype and flat.numel() == tensor.numel():
            tensor = flat.view(tensor.shape)
        return [(f"{name}{index}", part) for index, part in enumerate(_plain(name, tensor))]
    if name.endswith(".router.expert_bias"):
        # Float16Module casts it, and the router casts it back at its next forward pass.
        return [(name, _plain(name, tensor).float())]
    return [(name, _plain(name, tensor))]


def _plain(name: str, tensor: Any) -> Any:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise InvalidArgumentError(
            f"Megatron's {name!r} is a {type(tensor).__name__}, and not a plain tensor; quantised "
            "parameters and Megatron's FSDP are not supported, so train without them, or export "
            "the weights and push them by name"
        )
    return tensor.detach()
