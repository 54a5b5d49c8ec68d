"""A tensor with no values, which records where torch's operations move one rank's elements."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rdmad import _pieces
from rdmad._errors import InvalidArgumentError
from rdmad._pieces import Dims, Piece

PADDING = -1  # The Piece.source of zeros that the traced code has added.

_aten = torch.ops.aten


class Traced(torch.Tensor):  # type: ignore[misc]
    """Stands for a whole tensor. It claims to be contiguous, so that torch asks for no copy.

    Attributes:
        pieces: The parts of the tensor that this rank holds.
        origins: The names of the tensors that it was made from.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    pieces: list[Piece]
    origins: tuple[str, ...]

    def __new__(cls, shape: Sequence[int], dtype: Any, pieces: list[Piece], *origins: str) -> Any:
        traced = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        traced.pieces, traced.origins = pieces, origins
        return traced

    @property
    def origin(self) -> str:
        return self.origins[0]

    def __repr__(self) -> str:
        return f"Traced({self.origin!r}, shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        packet, kwargs = function.overloadpacket, kwargs or {}
        if packet in _RESHAPES and function is not _aten.view.dtype:
            stand_in = torch.empty(args[0].shape, device="meta")
            return _reshape(args[0], tuple(function(stand_in, *args[1:], **kwargs).shape))
        handler = _HANDLERS.get(packet)
        if handler is None or (result := handler(*args, **kwargs)) is None:
            leaves = torch.utils._pytree.tree_leaves((args, kwargs))
            origin = next(leaf.origin for leaf in leaves if isinstance(leaf, cls))
            raise InvalidArgumentError(
                f"the checkpoint does not hold the values of {origin!r}, but others that are "
                f"computed from them (by {function}), so no view of it will do; convert the model "
                "yourself, and give its tensors by name"
            )
        return result


def _like(tensor: Traced, shape: Sequence[int], pieces: list[Piece]) -> Traced:
    return Traced(shape, tensor.dtype, pieces, *tensor.origins)


def _resized(tensor: Traced, dim: int, size: int) -> list[int]:
    return [size if index == dim else old for index, old in enumerate(tensor.shape)]


def _copy(tensor: Traced, *, dtype: Any = None, **_: Any) -> Traced | None:
    return _like(tensor, tensor.shape, tensor.pieces) if dtype in (None, tensor.dtype) else None


def _reshape(tensor: Traced, shape: Dims) -> Traced:
    return _like(tensor, shape, _pieces.reshape(tensor.pieces, tuple(tensor.shape), shape))


def _permute(tensor: Traced, order: Sequence[int]) -> Traced:
    shape = [tensor.shape[dim] for dim in order]
    return _like(tensor, shape, _pieces.permute(tensor.pieces, order))


def _transpose(tensor: Traced, first: int = 0, second: int = -1) -> Traced:
    order = list(range(tensor.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(tensor, order)


def _slice(
    tensor: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Traced:
    dim %= tensor.ndim
    kept = range(tensor.shape[dim])[start:end:step]
    return _like(tensor, _resized(tensor, dim, len(kept)), _pieces.narrow(tensor.pieces, dim, kept))


def _select(tensor: Traced, dim: int, index: int) -> Traced:
    index = range(tensor.shape[dim])[index]
    kept = tuple(size for at, size in enumerate(tensor.shape) if at != dim % tensor.ndim)
    return _reshape(_slice(tensor, dim, index, index + 1), kept)


def _unbind(tensor: Traced, dim: int = 0) -> list[Traced]:
    return [_select(tensor, dim, index) for index in range(tensor.shape[dim])]


def _split(tensor: Traced, size: int, dim: int = 0) -> list[Traced]:
    return [_slice(tensor, dim, at, at + size) for at in range(0, tensor.shape[dim], size)]


def _split_with_sizes(tensor: Traced, sizes: Sequence[int], dim: int = 0) -> list[Traced]:
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"{tensor} does not split into {sizes} along dimension {dim}")
    ends = itertools.accumulate(sizes, initial=0)
    return [_slice(tensor, dim, start, end) for start, end in itertools.pairwise(ends)]


def _cat(tensors: Sequence[Any], dim: int = 0) -> Traced | None:
    first = tensors[0]
    if not all(isinstance(t, Traced) and t.dtype == first.dtype for t in tensors):
        return None
    dim %= first.ndim
    pieces, size = [], 0
    for tensor in tensors:
        if _resized(tensor, dim, 0) != _resized(first, dim, 0):
            raise ValueError(f"{first} and {tensor} cannot be joined along dimension {dim}")
        pieces += _pieces.shift(tensor.pieces, dim, size)
        size += tensor.shape[dim]
    origins = dict.fromkeys(name for tensor in tensors for name in tensor.origins)
    return Traced(_resized(first, dim, size), first.dtype, pieces, *origins)


def _stack(tensors: Sequence[Any], dim: int = 0) -> Traced | None:
    if not all(isinstance(tensor, Traced) for tensor in tensors):
        return None
    dim %= tensors[0].ndim + 1
    return _cat([_reshape(t, (*t.shape[:dim], 1, *t.shape[dim:])) for t in tensors], dim)


def _index_select(tensor: Any, dim: int, index: Any) -> Traced | None:
    if index.is_meta or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    runs: list[range] = []
    for at in map(range(tensor.shape[dim]).__getitem__, index.tolist()):
        first = runs.pop().start if runs and runs[-1].stop == at else at
        runs.append(range(first, at + 1))
    return _cat([_slice(tensor, dim, run.start, run.stop) for run in runs], dim)


def _index(tensor: Any, indices: Sequence[Any]) -> Traced | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _index_select(tensor, *given[0]) if len(given) == 1 else None


def _new_zeros(tensor: Traced, shape: Sequence[int], **options: Any) -> Traced | None:
    none = (0,) * len(shape)
    pieces = [Piece(none, tuple(shape), PADDING, 0, none)] if all(shape) else []
    return _copy(_like(tensor, shape, pieces), **options)


_RESHAPES = {_aten.view, _aten._unsafe_view, _aten.squeeze, _aten.unsqueeze}
# A handler returns None for a call that does more than move elements.
_HANDLERS: dict[Any, Callable[..., Any]] = {
    _aten._to_copy: _copy,
    _aten.alias: _copy,
    _aten.cat: _cat,
    _aten.clone: _copy,
    _aten.detach: _copy,
    _aten.index: _index,
    _aten.index_select: _index_select,
    _aten.new_zeros: _new_zeros,
    _aten.permute: _permute,
    _aten.select: _select,
    _aten.slice: _slice,
    _aten.split: _split,
    _aten.split_with_sizes: _split_with_sizes,
    _aten.stack: _stack,
    _aten.t: _transpose,
    _aten.transpose: _transpose,
    _aten.unbind: _unbind,
}
