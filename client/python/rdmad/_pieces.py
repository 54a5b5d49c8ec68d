"""Where the elements that one rank holds of a tensor end up, as the tensor is cut and reshaped.

This is arithmetic on shapes alone. A piece always stays a strided view of the memory that it began
in, so one that a reshape would tear is replaced by several.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Dims = tuple[int, ...]


class Piece(NamedTuple):
    """A box of a tensor that is not empty, and the memory that has its elements."""

    offset: Dims
    extent: Dims
    source: int  # Which memory. The caller does the numbering.
    start: int  # Of the box's first element in that memory, in elements.
    strides: Dims


def narrow(pieces: Iterable[Piece], dim: int, kept: range) -> list[Piece]:
    """Keeps those indices of one dimension, which must rise."""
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
    """Elements keep their row-major order."""
    pieces = permute(pieces, [dim for dim, size in enumerate(old) if size != 1])
    if not pieces:
        return []
    # A boundary between two dimensions is known by how many elements lie inside it.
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
    """The boxes that a range of the flattened tensor makes: for a matrix, up to three."""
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
    """Folds `dim` into rows of `inner`: the end of one, whole ones, and the start of another."""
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
