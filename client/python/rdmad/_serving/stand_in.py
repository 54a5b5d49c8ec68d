"""A tensor with no data, which an engine's loader handles as if it were the real one."""

from collections.abc import Callable
from typing import Any

import torch

# Carries out an operation, given its arguments and keyword arguments.
Handler = Callable[[Any, Any, Any], Any]


class NeedsValuesError(Exception):
    """The loader asked for something that only real data has."""


class StandIn(torch.Tensor):
    """Passes every operation to its handler, on whichever thread it is used.

    Attributes:
        inner: A plain tensor with the same shape, strides and dtype, usually a meta tensor.
        source: The name of the version's tensor of which this is a view or an exact copy, if any.
        place: With a `source`, a meta tensor that says where in the source this lies.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    inner: Any
    handler: Handler
    source: str | None
    place: Any

    @staticmethod
    def __new__(
        cls: Any,
        inner: Any,
        handler: Handler,
        device: Any,
        source: str | None = None,
        place: Any = None,
    ) -> Any:
        made = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=device,
        )
        made.inner, made.handler, made.source, made.place = inner, handler, source, place
        return made

    @staticmethod
    def whole(name: str, dtype: Any, shape: tuple[int, ...], handler: Handler, device: Any) -> Any:
        place = torch.empty(shape, dtype=dtype, device="meta")
        return StandIn(place, handler, device, name, place)

    def __repr__(self, **_: Any) -> str:
        return f"tensor(size={tuple(self.shape)}, dtype={self.dtype})"

    # These bypass the dispatcher, and would expose memory that does not exist.
    def data_ptr(self) -> int:
        raise NeedsValuesError("the loader wants a tensor's address")

    def untyped_storage(self) -> Any:
        raise NeedsValuesError("the loader wants a tensor's storage")

    def numpy(self, **_: Any) -> Any:
        raise NeedsValuesError("the loader wants a tensor as an array")

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composite operators such as contiguous() arrive undecomposed.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = next(tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, cls))
        return first.handler(func, args, kwargs)


def tensors_in(args: Any, kwargs: Any) -> list[Any]:
    """Lists an operator's tensors.

    Arguments nest one deep, so this is far quicker than a pytree.
    """
    found: list[Any] = []
    for value in (*args, *kwargs.values()):
        found += value if isinstance(value, list | tuple) else [value]
    return [value for value in found if isinstance(value, torch.Tensor)]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        mapped = [map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    return value


def is_view_of_source(func: Any, first: Any) -> bool:
    """Whether an operation only takes a view of one of the version's tensors."""
    is_sourced = isinstance(first, StandIn) and first.inner is first.place
    return bool(is_sourced and func.is_view and func is not torch.ops.aten.view.dtype)


def view_of_source(func: Any, args: Any, kwargs: Any) -> Any:
    first = args[0]
    return map_tensors(
        lambda view: StandIn(view, first.handler, first.device, first.source, view),
        func(first.place, *args[1:], **kwargs),
    )
