"""Helpers for this rank's part of any kind of value that `push` takes."""

import sys
from typing import Any

from rdmad import _dtensor, _sharded_tensor, _subclasses
from rdmad._shard import Shard


def boxes_of(name: str, value: Any) -> list[Shard]:
    """Returns the boxes as plain torch tensors. A rank that holds nothing may have an empty box."""
    if isinstance(value, _dtensor.dtensor_type()):
        return _dtensor.to_shards(name, value)
    if isinstance(value, _sharded_tensor.sharded_tensor_type()):
        return _sharded_tensor.to_shards(value)
    if isinstance(value, Shard):
        return [value]
    if isinstance(value, list | tuple):
        return list(value)
    return [Shard(_subclasses.unwrap(name, value), value.shape)]


def whole_of(value: Any) -> tuple[tuple[int, ...], Any]:
    """Returns the global shape and the dtype."""
    if isinstance(value, list | tuple):
        value = value[0]
    if isinstance(value, Shard):
        return value.global_shape, value.tensor.dtype
    return tuple(value.shape), value.dtype


def on_meta(value: Any) -> Any:
    """A stand-in for the whole tensor, with no memory."""
    shape, dtype = whole_of(value)
    return sys.modules["torch"].empty(shape, dtype=dtype, device="meta")


def place_of(box: Shard) -> tuple[slice, ...]:
    """Returns the index of `box` in the whole tensor."""
    spans = zip(box.offset, box.tensor.shape, strict=True)
    return tuple([slice(start, start + size) for start, size in spans])
