"""Installing into a module that takes its weights through its own load hooks or methods.

Hooks are the user's code, and may fail half-way or drop a tensor. So the old weights are kept in
host memory until the module has given the new ones back (WHOLE, CURRENT).
"""

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

from rdmad import _extra_state
from rdmad._errors import InvalidArgumentError
from rdmad._frameworks import same_bits
from rdmad._holders import plain_tensors
from rdmad._module import Weights


class Loading:
    """One install through a module's load hooks or methods.

    Attributes:
        tensors: What to write. Each entry that is a copy is replaced by new memory, because the
            module may be using the copy.
    """

    def __init__(self, module: Any, weights: Weights) -> None:
        self._torch = sys.modules["torch"]
        self._module = module
        self._weights = weights
        self.tensors = dict(weights.tensors)
        first_of: dict[object, str] = {}
        for name in sorted(weights.tensors, key=weights.copies.__contains__):
            first = first_of.setdefault(self._identity(name), name)
            if name not in weights.copies or not isinstance(self.tensors[name], self._torch.Tensor):
                continue
            if first != name and _agree(name, weights.tensors[first], weights.tensors[name]):
                self.tensors[name] = self.tensors[first]  # Tied names must share their memory.
            else:
                self.tensors[name] = self._torch.empty_like(weights.tensors[name])

    @contextlib.contextmanager
    def around_write(self, missing: Collection[str]) -> Iterator[None]:
        """Loads what the block wrote to `tensors`. On failure, restores the module and raises."""
        old = {name: self._weights.tensors[name] for name in self._weights.copies}
        new = old | {name: self.tensors[name] for name in old.keys() - set(missing)}
        own = self._own_memory()
        at_risk = own if self._weights.load_may_fail else []
        with self._torch.no_grad():
            saved = [(memory, memory.to("cpu", copy=True)) for memory in at_risk]
            old = {name: _snapshot(name, value) for name, value in old.items()}
        yield
        is_frozen = any(memory.is_inference() for memory in own)
        with self._torch.inference_mode() if is_frozen else self._torch.no_grad():
            try:
                written = self._written_in_place() if self._weights.has_loaders else {}
                self._weights.load(new)
                self._check_taken(new, written)
            except BaseException as error:
                self._restore(saved)
                # Also restores state that hooks keep elsewhere.
                with contextlib.suppress(Exception):
                    self._weights.load(old)
                self._restore(saved)
                if not isinstance(error, Exception):
                    raise
                raise InvalidArgumentError(
                    "the module keeps its old weights, because loading the new ones failed "
                    f"({type(error).__name__}: {error}); its load hooks and methods must take "
                    "back what its state_dict() gives"
                ) from error

    def storages(self) -> set[Any]:
        """Returns the storages that the hooks may have written."""
        return {memory.untyped_storage() for memory in self._own_memory()}

    def _identity(self, name: str) -> object:
        """Returns a key that is equal for tied names, even if a hook has copied them separately."""
        slot = self._weights.slots.get(name)
        return id(self._weights.tensors[name] if slot is None else slot.tensor)

    def _own_memory(self) -> list[Any]:
        tensors = {id(slot.tensor): slot.tensor for slot in self._weights.slots.values()}
        found = [part.detach() for tensor in tensors.values() for part in _innermost(tensor)]
        return found + [unit.shard for unit in self._weights.units]

    def _restore(self, saved: list[tuple[Any, Any]]) -> None:
        before = iter(saved)
        for tensor in {id(s.tensor): s.tensor for s in self._weights.slots.values()}.values():
            for part, (memory, _) in zip(_innermost(tensor), before, strict=False):
                if not part.is_set_to(memory):  # A hook assigned to `.data`.
                    part.data = memory
        for slot in self._weights.slots.values():
            slot.table[slot.key] = slot.tensor
        for memory, values in saved:
            memory.copy_(values)

    def _written_in_place(self) -> dict[str, list[Any]]:
        """Saves the tensors that were written in place, to check that no loader changes them."""
        return {
            name: [part.to("cpu", copy=True) for part in plain_tensors(name, value)]
            for name, value in self.tensors.items()
            if name not in self._weights.copies
        }

    def _check_taken(self, new: dict[str, Any], written: dict[str, list[Any]]) -> None:
        now = Weights(self._module).tensors
        inexact = {}
        for name, value in new.items():
            if _extra_state.is_serialised(name, value) or _agree(name, now[name], value):
                continue
            dtype = self._held_as(name, value)
            if name in self._weights.slots and _agree(name, now[name], _rounded(value, dtype)):
                continue
            if not _agree(name, now[name], value, self._torch.finfo(dtype).eps):
                raise _not_taken(name)
            inexact[name] = now[name].clone()
        if inexact:
            self._check_not_dropped(new, inexact)
            now = Weights(self._module).tensors
        for name, parts in written.items():
            for held, part in zip(plain_tensors(name, now[name]), parts, strict=True):
                if not _agree(name, held.cpu(), part):
                    raise _not_taken(name)

    def _held_as(self, name: str, value: Any) -> Any:
        """Returns the coarsest dtype that the module may round a value to.

        A name that a hook has changed has no slot, so then every slot's dtype counts.
        """
        if not value.is_floating_point():
            raise _not_taken(name)
        slots = self._weights.slots
        held = [slot.tensor for slot in ([slots[name]] if name in slots else slots.values())]
        dtypes = [tensor.dtype for tensor in [value, *held] if tensor.is_floating_point()]
        return max(dtypes, key=lambda dtype: self._torch.finfo(dtype).eps)

    def _check_not_dropped(self, new: dict[str, Any], inexact: dict[str, Any]) -> None:
        """Tells rounding errors from a dropped update, by loading very different values.

        A hook that computes, as with `w + 1`, can err by as much as a small update. Only an element
        whose updates are dropped stays the same after such a load.
        """
        self._weights.load(new | {name: new[name].abs() * 2 + 1 for name in inexact})
        moved = Weights(self._module).tensors
        for name, held in inexact.items():
            parts = (plain_tensors(name, value) for value in (held, new[name], moved[name]))
            if any(((a != b) & (a == c)).any() for a, b, c in zip(*parts, strict=True)):
                raise _not_taken(name)
        self._weights.load(new)


def _not_taken(name: str) -> ValueError:
    return ValueError(f"tensor {name!r} comes back with other values than it was given")


def _rounded(value: Any, dtype: Any) -> Any:
    return value.to(dtype).to(value.dtype)


def _innermost(tensor: Any) -> list[Any]:
    """Returns the plain tensors inside any subclass, including a quantised one."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    fields = [getattr(tensor, field) for field in tensor.__tensor_flatten__()[0]]
    is_tensor = sys.modules["torch"].is_tensor
    return [part for field in fields if is_tensor(field) for part in _innermost(field)]


def _snapshot(name: str, value: Any) -> Any:
    """Clones extra state, which may be the very tensor that `set_extra_state` writes to."""
    return value.clone() if _extra_state.KEY in name else value


def _agree(name: str, a: Any, b: Any, rounding: float = 0) -> bool:
    """Whether this rank's parts of `a` and `b` are equal, within the relative error `rounding`."""
    for x, y in zip(plain_tensors(name, a), plain_tensors(name, b), strict=True):
        if x.shape != y.shape or x.dtype != y.dtype or x.device != y.device:
            return False
        if same_bits(x, y):
            continue
        if not rounding:
            return False
        x, y = x.float(), y.float()
        slack = 2 * rounding * float(y.nan_to_num(0, 0, 0).abs().max())
        if not x.allclose(y, rtol=0, atol=slack, equal_nan=True):
            return False
    return True
