"""Gathers small sharded tensors whole on every rank, as merging needs for adapters."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from rdmad._local import boxes_of, place_of, whole_of
from rdmad._module import Weights

_ALIGNMENT = 16  # Bytes. A view as a wider dtype must start at a multiple of its size.


def spread(name: str, value: Any, rest: float) -> Any:
    """Returns a new whole tensor, with this rank's boxes in place and `rest` elsewhere."""
    shape, dtype = whole_of(value)
    boxes = boxes_of(name, value)
    whole = torch.full(shape, rest, dtype=dtype, device=boxes[0].tensor.device)
    for box in boxes:
        whole[place_of(box)] = box.tensor.detach()
    return whole


def assemble(weights: Weights, names: Iterable[str]) -> dict[str, Any]:
    """Returns the named tensors whole, with one collective for each process group.

    Every rank must give the same names.
    """
    by_groups: dict[tuple[Any, ...], list[str]] = {}
    for name in names:
        by_groups.setdefault(weights.groups_of(name), []).append(name)
    wholes: dict[str, Any] = {}
    for groups, alike in by_groups.items():
        parts = {name: spread(name, weights.tensors[name], 0) for name in alike}
        wholes |= _combine(parts, groups) if groups else parts
    return wholes


def _combine(parts: dict[str, Any], groups: tuple[Any, ...]) -> dict[str, Any]:
    """Merges the ranks' zero-filled tensors with a bytewise MAX all-reduce.

    That is exact: where one rank has a byte, the others have zero or the same byte.
    """
    starts, size = {}, 0
    for name, part in parts.items():
        starts[name], size = size, size + math.ceil(part.nbytes / _ALIGNMENT) * _ALIGNMENT
    # Weights that are offloaded to the host may have a group that takes only GPU tensors.
    own = next(iter(parts.values())).device
    usable = [device.type for device in groups[0]._device_types]
    packed = torch.zeros(size, dtype=torch.uint8, device=own if own.type in usable else usable[0])
    views = {
        name: packed[starts[name] :][: part.nbytes].view(part.dtype).view(part.shape).copy_(part)
        for name, part in parts.items()
    }
    for group in groups:
        dist.all_reduce(packed, dist.ReduceOp.MAX, group)
    return {name: parts[name].copy_(view) for name, view in views.items()}
