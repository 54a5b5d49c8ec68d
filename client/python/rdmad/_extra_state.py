"""The entries that `get_extra_state` adds to a state dict, as Transformer Engine's layers do."""

import dataclasses
import enum
import io
from collections.abc import Mapping
from typing import Any

from rdmad._errors import InvalidArgumentError
from rdmad._shard import Shard

KEY = "_extra_state"
_OPAQUE = (type(None), bytes, bytearray, io.BytesIO, str, enum.Enum)


def is_nested(name: str, value: Any) -> bool:
    """Whether this is extra state that is not itself a tensor. Versions hold only tensors."""
    if not name.endswith(KEY):
        return False
    first = value[0] if isinstance(value, list | tuple) and value else value
    return not (isinstance(first, Shard) or hasattr(value, "__dlpack__"))


def flatten(name: str, value: Any) -> dict[str, Any]:
    """Returns an entry as tensors by name. `{"scale": 2.0}` becomes `_extra_state.scale`."""
    if not is_nested(name, value):
        return {name: value}
    if isinstance(value, _OPAQUE):
        return {}
    import torch

    tensors: dict[str, Any] = {}
    for path, leaf in _leaves(name, value):
        if isinstance(leaf, (*_OPAQUE, torch.dtype, torch.device)):
            continue
        if path in tensors or not isinstance(leaf, torch.Tensor | int | float):
            raise InvalidArgumentError(
                f"the extra state {path!r}, a {type(leaf).__name__}, cannot be carried; have "
                "get_extra_state return tensors and numbers, in lists and dicts with distinct paths"
            )
        dtype = torch.float64 if isinstance(leaf, float) else None
        tensors[path] = (
            leaf if torch.is_tensor(leaf) else torch.tensor(leaf, dtype=dtype, device="cpu")
        )
    return tensors


def unflatten(name: str, old: Any, tensors: Mapping[str, Any]) -> Any:
    """The inverse of `flatten`: returns an entry shaped like `old`, with values from `tensors`."""
    if not is_nested(name, old):
        return tensors.get(name, old)
    from torch.utils import _pytree

    leaves = [
        tensors[path].item()
        if path in tensors and isinstance(leaf, int | float)
        else tensors.get(path, leaf)
        for path, leaf in _leaves(name, old)
    ]
    return _pytree.tree_unflatten(leaves, _pytree.tree_structure(old))


def is_unwanted(name: str, value: Any) -> bool:
    """Whether a reader has no use for this entry. An empty tensor stands for no state."""
    return name.endswith(KEY) and (getattr(value, "shape", ()) == (0,) or not flatten(name, value))


def is_serialised(name: str, value: Any) -> bool:
    """Whether this is a layer's bookkeeping, as bytes in a tensor."""
    return name.endswith(KEY) and str(getattr(value, "dtype", "")).endswith("uint8")


def _leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    from torch.utils import _pytree

    return [
        (".".join([name, *(str(dataclasses.astuple(key)[0]) for key in path)]), leaf)
        for path, leaf in _pytree.tree_leaves_with_path(value)
    ]
