"""Converts a range of a flattened tensor, as FSDP1 and ZeRO-3 give each rank, into boxes."""

import functools
from typing import Any

from rdmad import _pieces
from rdmad._pieces import Dims, Piece
from rdmad._shard import Shard


def boxes_of(
    flat: Any, shape: Dims, held: range, strides: Dims | None = None, kind: type[Shard] = Shard
) -> list[Shard]:
    """Returns views of `flat`, which starts with the elements `held` of a dense tensor's memory.

    Args:
        strides: The whole tensor's strides, if it is not row-major.
    """
    if not held:  # An empty box still says that the tensor exists. A scalar has no empty box.
        return [kind(flat[:0].view([0] * len(shape)), shape)] if shape else []
    origin = flat.storage_offset()
    return [
        kind(
            flat.as_strided(piece.extent, piece.strides, origin + piece.start), shape, piece.offset
        )
        for piece in _pieces_of(shape, held, strides)
    ]


@functools.lru_cache(maxsize=4096)
def _pieces_of(shape: Dims, held: range, strides: Dims | None) -> list[Piece]:
    dims = range(len(shape))
    outermost_first = sorted(dims, key=strides.__getitem__, reverse=True) if strides else list(dims)
    pieces = _pieces.of_flat_range(tuple(shape[dim] for dim in outermost_first), held)
    return _pieces.permute(pieces, [outermost_first.index(dim) for dim in dims])
