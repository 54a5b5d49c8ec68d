"""Loads a layer again, after SGLang has converted its weights for a kernel.

A conversion may replace parameters, transpose them, or pack them in place. SGLang can undo few of
those. So each layer is noted as it was built, and is put back in that state for its loader.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from rdmad._errors import DataLossError

_FEW = 2**16  # Tensors of this many elements may be scales, whose first values have a meaning.
_TABLES = ("_parameters", "_buffers")


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _like(parameter: Any, data: Any) -> Any:
    """With the same class, and so with the same loader."""
    made = torch.Tensor._make_subclass(type(parameter), data)
    for key, value in vars(parameter).items():
        is_own_method = getattr(value, "__self__", None) is parameter
        vars(made)[key] = value.__func__.__get__(made) if is_own_method else value
    return made


class _BuiltSlot:
    """A parameter or a buffer before its first load. It keeps none of the model's memory alive."""

    def __init__(self, tensor: Any) -> None:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        self.twin = _like(tensor, meta)
        self._tensor = weakref.ref(tensor)
        self._memory = weakref.ref(tensor.untyped_storage())
        self._offset = tensor.storage_offset()
        is_kept = tensor.numel() <= _FEW and not tensor.is_meta
        self._first = tensor.detach().to("cpu", copy=True) if is_kept else None

    def is_still(self, live: Any) -> bool:
        return live is not None and live is self._tensor() and _layout(live) == _layout(self.twin)

    def is_marked(self, live: Any) -> bool:
        return _has_new_marks(vars(self.twin), vars(live))

    def within(self, live: Any) -> Any | None:
        """The slot, on its first memory, if the converted tensor is still there."""
        twin, memory = self.twin, None if live is None else live.untyped_storage()
        size_bytes = self._offset * twin.itemsize + twin.untyped_storage().nbytes()
        if memory is None or memory is not self._memory() or memory.nbytes() < size_bytes:
            return None
        data = torch.empty(0, dtype=twin.dtype, device=live.device)
        return _like(twin, data.set_(memory, self._offset, twin.shape, twin.stride()))

    def renew(self, live: Any, device: Any) -> Any:
        """As it was built. If it needs new memory, that is on `device`, or nowhere."""
        if self.is_still(live):
            return _like(self.twin, live.data)
        if device is None:
            return self.twin
        made = self.within(live)
        if made is None:
            made = _like(self.twin, torch.empty_like(self.twin.data, device=device))
        made.data.zero_() if self._first is None else made.data.copy_(self._first)
        return made


class BuiltLayer:
    """A module that has a `quant_method`, as it was before its first load."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._plain = {key: value for key, value in vars(module).items() if _is_plain(value)}
        self._keys = set(vars(module))
        self._slots = {
            (table, key): _BuiltSlot(tensor)
            for table in _TABLES
            for key, tensor in getattr(module, table).items()
            if tensor is not None
        }

    def has_any(self, tensor_ids: Collection[int]) -> bool:
        return any(id(live) in tensor_ids for _, _, live in self._pair_slots())

    def is_converted(self) -> bool:
        """Whether its loader could not fill it now."""
        return not all(slot.is_still(live) for _, slot, live in self._pair_slots())

    def is_marked(self) -> bool:
        """Whether it may have a note that says "packed already", which would outlive a load."""
        slots = (slot.is_marked(live) for _, slot, live in self._pair_slots() if live is not None)
        return _has_new_marks(self._plain, vars(self.module)) or any(slots)

    def destinations(self) -> dict[str, Any]:
        """Its slots as they were built, where they still have memory."""
        found = {key: slot.within(live) for (_, key), slot, live in self._pair_slots()}
        return {key: tensor for key, tensor in found.items() if tensor is not None}

    def new_bytes(self) -> int:
        return sum(s.twin.nbytes for _, s, live in self._pair_slots() if s.within(live) is None)

    @contextlib.contextmanager
    def unconverted(self, device: Any | None) -> Iterator[None]:
        """Afterwards the module has its tensors back, and any numbers that have been set.

        Args:
            device: For the slots that need new memory. With None, converted ones are meta tensors.
        """
        state = vars(self.module)
        serving = dict(state)
        tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
        for (table, key), slot, live in self._pair_slots():
            tables[table][key] = slot.renew(live, device)
        for table in _TABLES:
            tables[table] |= dict.fromkeys(serving[table].keys() - tables[table].keys())
        # A conversion may note that it is done, or keep what it has derived.
        for key in [key for key in state.keys() - self._keys if not callable(state[key])]:
            del state[key]
        state |= self._plain | tables
        del tables
        try:
            yield
            if device is not None:
                serving |= {key: v for key, v in state.items() if isinstance(v, float)}
        finally:
            state.clear()
            state |= serving

    def _pair_slots(self) -> Iterator[tuple[tuple[str, str], _BuiltSlot, Any]]:
        for (table, key), slot in self._slots.items():
            yield (table, key), slot, getattr(self.module, table).get(key)


def _has_new_marks(built: dict[str, Any], now: dict[str, Any]) -> bool:
    flags = (key for key, value in now.items() if isinstance(value, bool) and key != "training")
    return any(now[key] != (built.get(key) is True) for key in flags)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


class Addresses:
    """Where the tensors of a module are now, which is where CUDA graphs will look for them."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._tensors = {key: (tensor, tensor.detach()) for key, tensor in _tensors_of(module)}

    def restore(self) -> None:
        """Copies any tensor that has been replaced into the old one, and puts that back."""
        for key, new in list(_tensors_of(self._module)):
            old, memory = self._tensors.get(key, (None, None))
            if old is None or memory is None:
                continue
            if not memory.is_set_to(new):
                if (new.dtype, new.shape) != (memory.dtype, memory.shape):
                    raise DataLossError(
                        f"SGLang has made {key!r} of a {type(self._module).__name__} with another "
                        "shape or dtype than at its start"
                    )
                is_shared = new.untyped_storage() is memory.untyped_storage()
                memory.copy_(new.clone() if is_shared else new)
            if not old.is_set_to(memory):
                old.data = memory
            if new is not old:
                _table_of(self._module, key)[key] = old


def _tensors_of(module: Any) -> Iterable[tuple[str, Any]]:
    tables = module._parameters, module._buffers, vars(module)
    return ((k, v) for table in tables for k, v in table.items() if isinstance(v, torch.Tensor))


def _table_of(module: Any, key: str) -> Any:
    return next(t for t in (module._parameters, module._buffers, vars(module)) if key in t)
