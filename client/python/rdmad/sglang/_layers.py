"""Reloads a layer after SGLang has converted its weights for a kernel.

A conversion may replace parameters, transpose them, or pack them in place, and SGLang can undo few
of those. So each layer is recorded as it was built, and is put back in that state for its loader.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

_FEW = 2**16  # Tensors of up to this many elements may be scales, whose initial values matter.
_TABLES = ("_parameters", "_buffers")


def list_helpers(module: Any) -> list[Any]:
    """Returns the objects that convert a module's weights. They may keep flags and tensors."""
    found = [module]
    for owner in found:
        for key in ("quant_method", "scheme", "kernel"):
            helper = vars(owner).get(key)
            if hasattr(helper, "__dict__") and all(helper is not known for known in found):
                found.append(helper)
    return found[1:]


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _like(parameter: Any, data: Any) -> Any:
    """Returns a parameter like `parameter`, with the same class and loader, that holds `data`."""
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
        """Returns the slot as built, on its original memory, or None if `live` has left that."""
        twin, memory = self.twin, None if live is None else live.untyped_storage()
        size_bytes = self._offset * twin.itemsize + twin.untyped_storage().nbytes()
        if memory is None or memory is not self._memory() or memory.nbytes() < size_bytes:
            return None
        data = torch.empty(0, dtype=twin.dtype, device=live.device)
        return _like(twin, data.set_(memory, self._offset, twin.shape, twin.stride()))

    def renew(self, live: Any, device: Any) -> Any:
        """Returns the slot as it was built. New memory goes on `device`, or on meta for None."""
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
        self._helpers = [(helper, _flags_of(vars(helper))) for helper in list_helpers(module)]
        self._slots = {
            (table, key): _BuiltSlot(tensor)
            for table in _TABLES
            for key, tensor in getattr(module, table).items()
            if tensor is not None
        }

    def has_any(self, tensor_ids: Collection[int]) -> bool:
        return any(id(live) in tensor_ids for _, _, live in self._pair_slots())

    def is_converted(self) -> bool:
        """Whether its slots have changed so that its loader could not fill them now."""
        return not all(slot.is_still(live) for _, slot, live in self._pair_slots())

    def is_marked(self) -> bool:
        """Whether a flag has changed, such as "packed already", which would outlive a load."""
        slots = (slot.is_marked(live) for _, slot, live in self._pair_slots() if live is not None)
        helpers = (_has_new_marks(flags, vars(helper)) for helper, flags in self._helpers)
        return _has_new_marks(self._plain, vars(self.module)) or any(slots) or any(helpers)

    def destinations(self) -> dict[str, Any]:
        """Returns its slots as they were built, where they still have their memory."""
        found = {key: slot.within(live) for (_, key), slot, live in self._pair_slots()}
        return {key: tensor for key, tensor in found.items() if tensor is not None}

    def new_bytes(self) -> int:
        return sum(s.twin.nbytes for _, s, live in self._pair_slots() if s.within(live) is None)

    @contextlib.contextmanager
    def unconverted(self, device: Any | None) -> Iterator[None]:
        """Puts the module in its built state, for the block.

        Afterwards the module has its serving tensors back, and keeps any floats that the block set.

        Args:
            device: For the slots that need new memory. With None, converted slots are meta tensors.
        """
        state = vars(self.module)
        serving = dict(state)
        tables: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
        for (table, key), slot, live in self._pair_slots():
            tables[table][key] = slot.renew(live, device)
        for table in _TABLES:
            tables[table] |= dict.fromkeys(serving[table].keys() - tables[table].keys())
        # Drop what conversions added: flags that say "done", and derived values.
        for key in [key for key in state.keys() - self._keys if not callable(state[key])]:
            del state[key]
        state |= self._plain | tables
        del tables
        flags = [_replace_flags(helper, built) for helper, built in self._helpers]
        try:
            yield
            if device is not None:
                serving |= {key: v for key, v in state.items() if isinstance(v, float)}
        finally:
            state.clear()
            state |= serving
            for (helper, _), own in zip(self._helpers, flags, strict=True):
                _replace_flags(helper, own)

    def _pair_slots(self) -> Iterator[tuple[tuple[str, str], _BuiltSlot, Any]]:
        for (table, key), slot in self._slots.items():
            yield (table, key), slot, getattr(self.module, table).get(key)


def _flags_of(state: dict[str, Any]) -> dict[str, bool]:
    return {key: v for key, v in state.items() if isinstance(v, bool) and key != "training"}


def _replace_flags(owner: Any, flags: dict[str, bool]) -> dict[str, bool]:
    """Replaces the owner's flags, and returns the old ones."""
    old = _flags_of(vars(owner))
    for key in old:
        del vars(owner)[key]
    vars(owner).update(flags)
    return old


def _has_new_marks(built: dict[str, Any], now: dict[str, Any]) -> bool:
    return any(flag != (built.get(key) is True) for key, flag in _flags_of(now).items())


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)
