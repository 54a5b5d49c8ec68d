"""Tracks where a rank's elements of a tensor end up, as the tensor is cut and reshaped.

This is arithmetic on shapes alone. A piece is always a strided view of its original memory. If a
reshape would make that impossible, the piece is replaced by several.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Dims = tuple[int, ...]


class Piece(NamedTuple):
    """A non-empty box of a tensor, and the memory that holds its elements."""

    offset: Dims
    extent: Dims
    source: int  # Identifies the memory. The caller does the numbering.
    start: int  # The offset of the box's first element in that memory, in elements.
    strides: Dims


def narrow(pieces: Iterable[Piece], dim: int, kept: range) -> list[Piece]:
    """Keeps only the indices `kept`, which must ascend, of dimension `dim`."""
    narrowed = []
    for offset, extent, source, start, strides in pieces:
        first = max(-((kept.start - offset[dim]) // kept.step), 0)
        stop = min(-((kept.start - offset[dim] - extent[dim]) // kept.step), len(kept))
        if first < stop:
            narrowed.append(
                Piece(
                    _splice(offset, dim, 1, first),
                    _splice(extent, dim, 1, stop - first),
                    source,
                    start + (kept[first] - offset[dim]) * strides[dim],
                    _splice(strides, dim, 1, strides[dim] * kept.step),
                )
            )
    return narrowed


def shift(pieces: Iterable[Piece], dim: int, by: int) -> list[Piece]:
    return [p._replace(offset=_splice(p.offset, dim, 1, p.offset[dim] + by)) for p in pieces]


def permute(pieces: Iterable[Piece], order: Sequence[int]) -> list[Piece]:
    def pick(values: Dims) -> Dims:
        return tuple([values[dim] for dim in order])

    return [
        Piece(pick(p.offset), pick(p.extent), p.source, p.start, pick(p.strides)) for p in pieces
    ]


def reshape(pieces: Iterable[Piece], old: Dims, new: Dims) -> list[Piece]:
    """Reshapes from `old` to `new`. Elements keep their row-major order."""
    pieces = permute(pieces, [dim for dim, size in enumerate(old) if size != 1])
    if not pieces:
        return []
    # A boundary between two dimensions is identified by the product of the sizes after it.
    shape = tuple(size for size in old if size != 1)
    wanted = set(_boundaries(new))
    inner = _boundaries(shape)
    for dim in reversed(range(len(shape) - 1)):
        if inner[dim] not in wanted:
            pieces = [part for p in pieces for part in _merge(p, dim, shape[dim + 1])]
            shape = _splice(shape, dim, 2, shape[dim] * shape[dim + 1])
    for dim, size in enumerate(new):
        if size == 1:
            pieces = [_insert_unit(piece, dim) for piece in pieces]
            shape = _splice(shape, dim, 0, 1)
        elif size != shape[dim]:
            pieces = [part for p in pieces for part in _split(p, dim, shape[dim] // size)]
            shape = _splice(shape, dim, 1, size, shape[dim] // size)
    return pieces


def of_flat_range(shape: Dims, held: range) -> list[Piece]:
    """Returns the boxes that a range of the flattened tensor covers: up to three for a matrix."""
    flat = [Piece((held.start,), (len(held),), 0, 0, (1,))] if held else []
    return reshape(flat, (math.prod(shape),), shape)


def _boundaries(shape: Dims) -> list[int]:
    return [math.prod(shape[dim:]) for dim in range(1, len(shape))]


def _merge(piece: Piece, dim: int, inner: int) -> Iterator[Piece]:
    """Joins `dim` with the next dimension, whose size is `inner`."""
    row, column = piece.offset[dim : dim + 2]
    rows, columns = piece.extent[dim : dim + 2]
    row_stride, stride = piece.strides[dim : dim + 2]
    if columns == inner and row_stride == stride * inner:
        rows, columns = 1, rows * inner
    for index in range(rows):
        yield Piece(
            _splice(piece.offset, dim, 2, (row + index) * inner + column),
            _splice(piece.extent, dim, 2, columns),
            piece.source,
            piece.start + index * row_stride,
            _splice(piece.strides, dim, 2, stride),
        )


def _split(piece: Piece, dim: int, inner: int) -> Iterator[Piece]:
    """Folds `dim` into rows of `inner`.

    Yields up to a partial row, whole rows and a partial row.
    """
    first, stride = piece.offset[dim], piece.strides[dim]
    stop = first + piece.extent[dim]
    whole_from = min(-(-first // inner) * inner, stop)
    whole_to = max(stop // inner * inner, whole_from)
    for begin, end in itertools.pairwise((first, whole_from, whole_to, stop)):
        if begin < end:
            columns = min(end - begin, inner)
            yield Piece(
                _splice(piece.offset, dim, 1, *divmod(begin, inner)),
                _splice(piece.extent, dim, 1, (end - begin) // columns, columns),
                piece.source,
                piece.start + (begin - first) * stride,
                _splice(piece.strides, dim, 1, stride * inner, stride),
            )


def _insert_unit(piece: Piece, dim: int) -> Piece:
    return piece._replace(
        offset=_splice(piece.offset, dim, 0, 0),
        extent=_splice(piece.extent, dim, 0, 1),
        strides=_splice(piece.strides, dim, 0, 1),
    )


def _splice(values: tuple[T, ...], at: int, dropped: int, *added: T) -> tuple[T, ...]:
    return (*values[:at], *added, *values[at + dropped :])
