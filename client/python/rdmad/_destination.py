"""What a reader gave as `into`: a module, or named tensors."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from rdmad import _core, _extra_state, _fsdp2, _holders, _merged, _subclasses
from rdmad._errors import InvalidArgumentError
from rdmad._intake import Intake, each_named
from rdmad._loading import Loading
from rdmad._lost_writes import Audit
from rdmad._module import Weights, is_module
from rdmad._name_rules import name_rules
from rdmad._references import Argument

T = TypeVar("T")
# Given the names that the version lacks, a context in which to write the shards.
_Guard = Callable[[Collection[str]], contextlib.AbstractContextManager[None]]


class Write:
    """One install's memory, and what makes the model compute with it afterwards (CURRENT)."""

    def __init__(self, tensors: Mapping[str, Any], guard: _Guard) -> None:
        intake = _take_in(tensors, writing=True)
        self.shards = intake.shards
        self._storages = intake.storages
        self._wrappers = intake.wrappers
        self._guard = guard

    def apply(self, install: Callable[[_core.ShardList], T], missing: Collection[str]) -> T:
        """Has `install` write the shards. If this raises, the model has its old weights (WHOLE)."""
        with self._guard(missing):
            result = install(self.shards)
        for wrapper in self._wrappers:
            _subclasses.forget_derived(wrapper)
        _fsdp2.refresh(self._storages)
        forget_casts()
        return result


class Destination:
    """Looks up the memory afresh at each use, since it may have moved.

    Whoever makes one must then delete their own variable for `into`. Whether anybody keeps a dict
    tells a copy that is on its way to `load_state_dict` from one that is lost.
    """

    def __init__(self, into: Any) -> None:
        self._is_module = is_module(into)
        # The caller's own dict is held, so that an entry that is replaced later is the one written.
        self._is_callers = self._is_module or isinstance(into, dict)
        self._into = Argument(into if self._is_callers else dict(each_named(into)))
        self._once_reachable: set[str] = set()

    def describe(self, *, strict: bool) -> _core.ShardList:
        """What to stage, for an install that comes later."""
        if self._is_module:
            return self.prepare(strict=strict).shards
        audit = Audit(self._into.value, is_kept=True)
        audit.remember()
        self._once_reachable = audit.reachable_names()
        return _take_in(_require_some(self._into.value, strict), writing=True).shards

    def prepare(self, *, strict: bool = False, during_call: bool = False) -> Write:
        """Looks up the memory for one install, and changes nothing.

        Args:
            during_call: The blocking call that was given `into` is still running.
        """
        if self._is_module:
            return _prepare_module(self._into.value, strict)
        is_kept = self._into.is_kept(during_call=during_call and self._is_callers)
        _merged.check_destination(self._into.value)
        audit = Audit(self._into.value, is_kept=is_kept)
        audit.find_left()
        audit.find_copies(self._once_reachable)

        def guard(missing: Collection[str]) -> contextlib.AbstractContextManager[None]:
            audit.enforce(missing)
            return contextlib.nullcontext()

        return Write(_require_some(self._into.value, strict), guard)

    def inspect(self) -> tuple[_core.ShardList, list[str]]:
        """What to verify, and the names for which FSDP computes with something else."""
        if self._is_module:
            weights = Weights(self._into.value)
            tensors, stale = weights.tensors, weights.stale_in_fsdp1()
        else:
            tensors, stale = self._into.value, []
            _merged.check_destination(tensors)
            audit = Audit(tensors, is_kept=True)
            audit.find_left()
            audit.enforce()
        intake = _take_in(tensors, writing=False)
        if storages := _fsdp2.stale_storages(intake.storages):
            memories = _holders.survey(tensors)
            stale += [name for storage in storages for name in memories[storage].names]
        return intake.shards, stale

    def ranks(self) -> list[int]:
        """The global ranks that hold a module between them. Empty for any other destination."""
        dist = sys.modules.get("torch.distributed")
        if self._is_module and dist and dist.is_available() and dist.is_initialized():
            return Weights(self._into.value).ranks()
        return []

    def names_of_lists(self) -> set[str]:
        if self._is_module:
            return set()
        return {name for name, value in self._into.value.items() if isinstance(value, list | tuple)}


def destination_of(into: Any) -> Destination | None:
    return None if into is None else Destination(into)


def forget_casts() -> None:
    """Inside a `torch.autocast` block, this thread would go on using casts of the old weights."""
    if torch := sys.modules.get("torch"):
        torch.clear_autocast_cache()


def _prepare_module(module: Any, strict: bool) -> Write:
    weights = Weights(module, for_install=True)
    for name, slot in weights.slots.items():
        if hasattr(slot.tensor, "ds_shape"):
            raise InvalidArgumentError(
                f"tensor {name!r} is partitioned by DeepSpeed ZeRO-3, which would discard a write "
                "to it; pull without `into`, and load the result as DeepSpeed does a checkpoint"
            )
    loading = Loading(module, weights) if weights.needs_load else None

    @contextlib.contextmanager
    def guard(missing: Collection[str]) -> Iterator[None]:
        with loading.around_write(missing) if loading else contextlib.nullcontext():
            yield
        for unit in weights.units:
            unit.refresh()
        if loading:  # It has written memory that is not among the shards.
            _fsdp2.refresh(loading.storages())

    return Write(_require_some(loading.tensors if loading else weights.tensors, strict), guard)


def _require_some(tensors: Mapping[str, Any], strict: bool) -> Mapping[str, Any]:
    if strict and all(_extra_state.is_unwanted(*entry) for entry in each_named(tensors)):
        raise InvalidArgumentError(
            "`into` has no tensors, so nothing would be updated; check for an iterator that was "
            "used up, or give strict=False on a rank that holds none"
        )
    return tensors


def _take_in(tensors: Mapping[str, Any], *, writing: bool) -> Intake:
    intake = Intake(None, name_rules(), writing=writing)
    for name, value in each_named(tensors):
        if not _extra_state.is_unwanted(name, value):
            intake.add(name, value)
    return intake
