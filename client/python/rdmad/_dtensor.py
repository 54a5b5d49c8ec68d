"""Computes which boxes of its global tensor a rank's DTensor holds.

torch's own helper is slow, and returns a single box, which is wrong for a lone strided shard.
"""

import functools
import itertools
import sys
from dataclasses import dataclass
from typing import Any

from rdmad import _subclasses
from rdmad._errors import InvalidArgumentError
from rdmad._shard import Replica, Shard

# Global indices along one dimension, in the order in which a rank stores them.
Runs = list[range]


@dataclass(frozen=True)
class Box:
    index: tuple[slice, ...] | None  # An index into the local tensor, or None for all of it.
    offset: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...] | None  # None on a rank outside the mesh.
    boxes: tuple[Box, ...]
    is_owner: bool  # This rank's coordinate is 0 on every mesh dimension that replicates.


def dtensor_type() -> Any:
    """Returns the class, or an empty tuple if it is not imported. Either suits `isinstance`."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def unwrap(name: str, dtensor: Any) -> tuple[Any, Layout]:
    """Returns the plain local tensor, and its place in the global tensor."""
    spec = dtensor._spec
    try:
        # The coordinate is part of the cache key, because an elastic restart can change it.
        layout = _layout_of(spec, tuple(spec.mesh.get_coordinate() or ()))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"tensor {name!r}: {error}") from None
    local = dtensor._local_tensor  # to_local() would cost more than the rest of this function.
    if layout.local_shape is not None and local.shape != layout.local_shape:
        raise InvalidArgumentError(
            f"tensor {name!r}: its placements give this rank the shape {layout.local_shape}, but "
            f"it holds {tuple(local.shape)}; cut it as torch.chunk does, or use rdmad.Shard"
        )
    return _subclasses.unwrap(name, local), layout


def to_shards(name: str, dtensor: Any) -> list[Shard]:
    local, layout = unwrap(name, dtensor)
    kind = Shard if layout.is_owner else Replica
    return [
        kind(local if box.index is None else local[box.index], layout.global_shape, box.offset)
        for box in layout.boxes
    ]


@functools.lru_cache(maxsize=4096)
def _layout_of(spec: Any, coordinate: tuple[int, ...]) -> Layout:
    shape = tuple(spec.shape)
    for placement in spec.placements:
        _check_placement(placement)
    if not coordinate:
        return Layout(shape, None, (), is_owner=False)

    held = [[range(size)] for size in shape]
    for mesh_dim in _sharding_order(spec):
        placement = spec.placements[mesh_dim]
        held[placement.dim] = _share(
            held[placement.dim],
            groups=int(getattr(placement, "split_factor", 1)),
            ranks=spec.mesh.size(mesh_dim),
            rank=coordinate[mesh_dim],
        )
    return Layout(
        shape,
        tuple(_length(runs) for runs in held),
        _boxes(held),
        is_owner=not any(
            index
            for index, placement in zip(coordinate, spec.placements, strict=True)
            if placement.is_replicate()
        ),
    )


def _check_placement(placement: Any) -> None:
    if placement.is_partial():
        raise InvalidArgumentError(
            f"its placement {placement!r} is Partial, so no rank holds its values; redistribute it "
            "to Shard or Replicate first"
        )
    if type(placement).__name__ not in ("Replicate", "Shard", "_StridedShard"):
        raise InvalidArgumentError(
            f"its placement {placement!r} is not one that rdmad knows; say where its local tensor "
            "lies with rdmad.Shard"
        )


def _sharding_order(spec: Any) -> list[int]:
    """Returns the mesh dimensions that cut the tensor, in the order in which they cut."""
    if explicit := getattr(spec, "shard_order", None):
        return [mesh_dim for entry in explicit for mesh_dim in entry.mesh_dims]
    return [i for i, placement in enumerate(spec.placements) if not placement.is_replicate()]


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _chunk(positions: range, count: int, index: int) -> range:
    size = -(-len(positions) // count)
    return positions[index * size : (index + 1) * size]


def _share(runs: Runs, *, groups: int, ranks: int, rank: int) -> Runs:
    """Cuts `runs` into `groups`, and returns the rank's chunk of each. A plain Shard has one."""
    shared: Runs = []
    for group in range(groups):
        wanted = _chunk(_chunk(range(_length(runs)), groups, group), ranks, rank)
        position = 0
        for run in runs:
            part = run[max(wanted.start - position, 0) : max(wanted.stop - position, 0)]
            position += len(run)
            if part and shared and shared[-1].stop == part.start:
                shared[-1] = range(shared[-1].start, part.stop)
            elif part:
                shared.append(part)
    return shared


def _boxes(held: list[Runs]) -> tuple[Box, ...]:
    if not all(held):  # An empty box still says that the tensor exists.
        return (Box(None, (0,) * len(held)),)
    if all(len(runs) == 1 for runs in held):
        return (Box(None, tuple(runs[0].start for runs in held)),)
    choices = [
        [
            (slice(end - len(run), end), run.start)
            for run, end in zip(runs, itertools.accumulate(map(len, runs)), strict=True)
        ]
        for runs in held
    ]
    return tuple(
        Box(tuple(index for index, _ in choice), tuple(offset for _, offset in choice))
        for choice in itertools.product(*choices)
    )
