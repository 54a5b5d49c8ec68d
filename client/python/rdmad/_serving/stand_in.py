"""A tensor with no data, which an engine's loader slices as if it were the whole one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def memory_of(tensor: Any) -> int:
    """Equal for views of one storage, even on the meta device."""
    return int(tensor.untyped_storage()._cdata)


class StandIn(torch.Tensor):
    """Its views are stand-ins too. Any other operation gets `read(view)` in its place.

    `view` is a meta tensor whose shape, strides and offset say where in the whole tensor it lies.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    # Or some of SGLang's loaders would copy it on other threads, where no rehearsal can see.
    _sglang_runai_streamer_tensor = True

    @staticmethod
    def __new__(cls: Any, view: Any, read: Callable[[Any], Any]) -> Any:
        made = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device="cpu"
        )
        made._view, made._read = view, read
        return made

    def resolve(self) -> Any:
        return self._read(self._view)

    # These bypass the dispatcher, and would show memory that is not there.
    def data_ptr(self) -> int:
        raise TypeError("the loader wants a tensor's address")

    def untyped_storage(self) -> Any:
        raise TypeError("the loader wants a tensor's storage")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls) and func._schema.is_mutable:
            raise TypeError(f"the loader changes a tensor in place, with {func}")
        if isinstance(first, cls) and func.is_view:
            views = func(first._view, *args[1:], **kwargs)
            # In inference mode, the likes of contiguous() come here even when they copy.
            same = first.dtype, memory_of(first._view)
            if all((view.dtype, memory_of(view)) == same for view in tree_leaves(views)):
                return tree_map_only(torch.Tensor, lambda view: cls(view, first._read), views)
        args, kwargs = tree_map_only(cls, cls.resolve, (args, kwargs))
        if "device" in kwargs and getattr(args[0], "is_meta", False):
            kwargs["device"] = args[0].device  # A rehearsal has nothing to move.
        return func(*args, **kwargs)
