"""Loads a LoRA adapter into SGLang, only if SGLang would serve it as it was trained (WHOLE).

The checks are needed because SGLang cuts each rank's slice from a factor without checking its size,
ignores tensors that it has no place for, and crashes at an adapter's first use if a slice is too
small.
"""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.lora.utils import get_hidden_dim

from rdmad._errors import InvalidArgumentError
from rdmad._serving.lora import Adapter

_FACTOR = re.compile(r"(?P<path>.*)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")
_IN_LAYER = re.compile(r"layers\.(\d+)(\..*)")
_EXPERT = re.compile(r"(.*\.experts)(?:\.(\d+))?\.(\w+)")
_EMBEDDINGS = {"embed_tokens": "embed_tokens", "lm_head": "lm_head", "unembed_tokens": "lm_head"}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_EXPERT_PARTS = ("gate_proj", "up_proj", "w1", "w3")
_FIX = "push an adapter that was trained on this model, under PEFT's names"


class _Place(NamedTuple):
    """The matrix that a pair of factors adapts. No two pairs may have the same place."""

    key: tuple[Any, ...]
    inputs: int
    outputs: int


def load_adapter(manager: Any, ref: Any, adapter: Adapter, what: str) -> None:
    """Checks and loads an adapter. If this raises, call `unload_adapter`."""
    layers, config = _Layers(manager), _restate_config(what, adapter.config)
    for name, tensor in adapter.tensors.items():
        layers.check_given(what, name, tensor)
    result = manager.load_lora_adapter_from_tensors(ref, adapter.tensors, config)
    if not result.success:
        raise InvalidArgumentError(f"SGLang refuses {what}: {result.error_message}")
    layers.check_fused(what, manager.loras[ref.lora_id])
    _check_kept(what, adapter, manager.loras[ref.lora_id])
    try:
        _rehearse(manager, ref.lora_id)
    except Exception as error:
        raise InvalidArgumentError(
            f"{what} does not fit this model ({type(error).__name__}: {error}); {_FIX}"
        ) from error


def unload_adapter(manager: Any, ref: Any) -> None:
    """Unloads an adapter, which may be partly loaded, or not at all."""
    if ref.lora_id in manager.loras:
        manager.unload_lora_adapter(ref)
    manager.configs.pop(ref.lora_id, None)


def _restate_config(what: str, config: dict[str, Any]) -> dict[str, Any]:
    """Rewrites `config` for SGLang, which always scales every layer by lora_alpha / r."""
    for key, usual in ("rank_pattern", config["r"]), ("alpha_pattern", config["lora_alpha"]):
        if any(value != usual for value in (config.get(key) or {}).values()):
            raise InvalidArgumentError(
                f"{what} has a {key}, which SGLang ignores; train with one rank and one alpha"
            )
    if not config.get("use_rslora"):
        return config
    alpha = config["lora_alpha"] * math.sqrt(config["r"])
    return config | {"lora_alpha": alpha, "use_rslora": False}


class _Layers:
    """The layers that SGLang has prepared for adapters, with their whole sizes."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def check_given(self, what: str, name: str, tensor: Any) -> None:
        """Checks a tensor before SGLang joins fused layers' factors, which hides wrong sizes."""
        if _is_base_embedding(name):
            return
        factor = _FACTOR.fullmatch(name)
        if factor is None:
            raise InvalidArgumentError(
                f"{what} has {name!r}, which is no LoRA factor, and SGLang would pass it over; "
                "train with no modules_to_save and no biases"
            )
        inner = _IN_LAYER.search(name)
        is_known = _leaf(factor["path"]) in _EMBEDDINGS
        if not (int(inner[1]) < len(self._manager.lora_modules) if inner else is_known):
            raise _refuse_stray(what, name)
        if place := self._find(factor["path"]):
            _check_size(what, name, tensor, place)

    def check_fused(self, what: str, loaded: Any) -> None:
        taken = set()
        for name, tensor in self._list_own(loaded):
            factor = _FACTOR.fullmatch(name)
            place = factor and self._find(factor["path"])
            if not (factor and place) or (place.key, factor["factor"]) in taken:
                raise _refuse_stray(what, name)
            taken.add((place.key, factor["factor"]))
            _check_size(what, name, tensor, place)

    def _list_own(self, loaded: Any) -> Iterator[tuple[str, Any]]:
        """Yields the adapter's tensors, except those of other pipeline stages."""
        model = self._manager.base_model
        model = model if hasattr(model, "end_layer") else getattr(model, "model", None)
        first, end = getattr(model, "start_layer", 0), getattr(model, "end_layer", None)
        for layer in loaded.layers[first:end]:
            yield from layer.weights.items()

    def _find(self, path: str) -> _Place | None:
        inner = _IN_LAYER.search(path)
        if inner is None:
            kind = _EMBEDDINGS[_leaf(path)]
            return _Place((kind,), *self._measure(kind, 0))
        index, tail = int(inner[1]), inner[2]
        modules = {
            _IN_LAYER.split(name)[2]: getattr(module, "base_layer", module)
            for name, module in self._manager.lora_modules[index].items()
        }
        if expert := _EXPERT.fullmatch(tail):
            return self._find_expert(index, modules, expert)
        for own_tail, layer in modules.items():
            for ending, outputs in _list_outputs(own_tail, layer):
                if tail.endswith(ending):
                    return _Place((index, ending), layer.input_size, outputs)
        return None

    def _find_expert(self, index: int, modules: dict[str, Any], path: Any) -> _Place | None:
        """Finds an expert's place. A path with no expert number stands for all the experts."""
        count = max(getattr(layer, "num_experts", 0) for layer in (None, *modules.values()))
        _, number, leaf = path.groups()
        is_down = leaf in ("down_proj", "w2")
        if int(number or 0) >= count or not (is_down or leaf in ("gate_up_proj", *_EXPERT_PARTS)):
            return None
        inner, hidden = self._measure("down_proj_moe", index)
        if is_down:
            sizes = inner, hidden
        else:
            is_part = leaf in _EXPERT_PARTS
            sizes = (hidden, inner) if is_part else self._measure("gate_up_proj_moe", index)
        return _Place((index, number, leaf), *sizes)

    def _measure(self, kind: str, index: int) -> tuple[int, int]:
        manager = self._manager
        inputs, outputs = get_hidden_dim(kind, manager.base_hf_config, manager.base_model, index)
        return inputs, outputs


def _list_outputs(path: str, layer: Any) -> Iterator[tuple[str, int]]:
    """Yields a linear layer's path and width, then those of the checkpoint layers fused in it."""
    if not hasattr(layer, "output_size"):
        return
    widths = getattr(layer, "output_sizes", None) or [layer.output_size]
    if hasattr(layer, "total_num_kv_heads"):  # Its own sizes count each copy of a KV head.
        heads, kv_heads, size = layer.total_num_heads, layer.total_num_kv_heads, layer.head_size
        widths = [heads * size, kv_heads * size, kv_heads * getattr(layer, "v_head_size", size)]
    yield path, sum(widths)
    parent, _, leaf = path.rpartition(".")
    for part, width in zip(_FUSED.get(leaf, ()), widths, strict=False):
        yield f"{parent}.{part}", width


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]


def _is_base_embedding(name: str) -> bool:
    """Whether this is one of the base embeddings that PEFT saves beside an adapter of them."""
    path = name.removesuffix(".base_layer.weight")
    return path != name and _leaf(path) in _EMBEDDINGS


def _check_size(what: str, name: str, tensor: Any, place: _Place) -> None:
    is_a = name.removesuffix(".weight").endswith("A")
    axis, size, side = (-1, place.inputs, "inputs") if is_a else (-2, place.outputs, "outputs")
    if tensor.dim() < 2 or tensor.shape[axis] != size:
        raise InvalidArgumentError(
            f"{what} does not fit this model: {name!r} has shape {tuple(tensor.shape)}, and its "
            f"layer has {size} {side}; {_FIX}"
        )


def _check_kept(what: str, adapter: Adapter, loaded: Any) -> None:
    """Refuses embedding factors that SGLang dropped, as the configuration does not name them."""
    for name in adapter.tensors:
        is_embedding = _FACTOR.fullmatch(name) and not _IN_LAYER.search(name)
        if (
            is_embedding
            and name.replace("unembed_tokens", "lm_head") not in loaded.embedding_layers
        ):
            raise _refuse_stray(what, name)


def _refuse_stray(what: str, name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} has {name!r}, for which this server has no layer; {_FIX}, and see that its "
        "target_modules and the server's --lora-target-modules name that layer"
    )


def _rehearse(manager: Any, lora_id: str) -> None:
    """Does what SGLang will do at the adapter's first use, but on meta buffers."""
    pool = copy.copy(manager.memory_pool)
    vars(pool).update({k: _to_meta(v) for k, v in vars(pool).items() if k.endswith("_buffer")})
    layers = manager.lora_modules, manager.embed_tokens_module, manager.lm_head_module
    pool.load_lora_weight_to_buffer(lora_id, 0, manager.loras[lora_id], *layers)


def _to_meta(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_meta(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_meta(item) for item in value]
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value
