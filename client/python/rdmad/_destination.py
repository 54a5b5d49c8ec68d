"""What a reader gave as `into`: a module, or named tensors."""

import contextlib
import sys
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from rdmad import _core, _cuda, _extra_state, _fsdp2, _holders, _looks, _merged, _subclasses
from rdmad._checkpoint import Source
from rdmad._errors import Error, InvalidArgumentError
from rdmad._intake import each_named, take_in
from rdmad._loading import Loading
from rdmad._lost_writes import Audit
from rdmad._memo import Look, Memo, Memos
from rdmad._module import Weights, is_module
from rdmad._naming import Names
from rdmad._references import Argument
from rdmad._wants import Wants

T = TypeVar("T")
Shards = _core.ShardList | _core.PreparedShards
# Takes the names that the version lacks, and returns a context in which to write the shards.
_Guard = Callable[[Collection[str]], contextlib.AbstractContextManager[None]]


def _no_guard(_: Collection[str]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


@dataclass(kw_only=True)
class Write:
    """One install's memory, and the steps that make the model compute with it (CURRENT)."""

    shards: Shards
    keeper: object  # Keeps the shards' memory alive.
    storages: Container[Any]
    streams: dict[int, int]
    wrappers: Collection[Any] = ()
    guard: _Guard = _no_guard

    @classmethod
    def of(cls, tensors: Mapping[str, Any], guard: _Guard) -> "Write":
        intake = take_in(tensors, writing=True)
        return cls(
            shards=intake.shards,
            keeper=intake.shards,
            storages=intake.storages,
            streams=intake.streams,
            wrappers=intake.wrappers,
            guard=guard,
        )

    def prepared_shards(self) -> _core.PreparedShards:
        """Returns the shards in the form that `stage` takes."""
        if isinstance(self.shards, _core.ShardList):
            self.shards = _core.PreparedShards(self.shards)
        return self.shards

    def apply(self, install: Callable[[Shards], T], missing: Collection[str]) -> T:
        """Calls `install` to write the shards. If this raises, the old weights remain (WHOLE)."""
        with self.guard(missing):
            result = install(self.shards)
        for wrapper in self.wrappers:
            _subclasses.forget_derived(wrapper)
        _fsdp2.refresh(self.storages)
        forget_casts()
        return result


class Destination:
    """Finds the memory of `into` for each install, reusing a cached `Look` if nothing has moved.

    The caller must delete its own variable for `into` after creating a Destination. The dict's
    reference count tells whether the user keeps it, and so whether a copy in it can still reach
    `load_state_dict` or is lost.

    Args:
        memos: Caches a Look at `into` for later calls. Without it, each use looks the memory up.
    """

    def __init__(self, into: Any, memos: Memos | None = None) -> None:
        self._is_module = is_module(into)
        # Hold the caller's own dict, so that an entry replaced later is the one that is written.
        self._is_callers = self._is_module or isinstance(into, dict)
        self._into = Argument(into if self._is_callers else dict(each_named(into)))
        self._once_reachable: set[str] = set()
        self._is_described = False
        self.memos = memos
        self._memo: Memo | None = None
        if memos:  # Pairs become a new dict at each call, so their Look is of no use later.
            self._memo = memos.of(into) if self._is_callers else Memo()

    def describe(self, *, strict: bool) -> _core.PreparedShards:
        """Returns the shards to stage, for an install that comes later."""
        self._is_described = True
        memo, audit = self._memo, None
        look = memo.look if memo else None
        if look is None or not _looks.hold(look, self._into.value):
            is_kept = self._is_kept(during_call=True)
            audit = self._audit_ahead()
            look = self._look(audit, is_kept=is_kept) if memo and memo.count_miss() else None
            if memo:
                memo.look = look
        if look:
            self._once_reachable = look.of_dict.reachable_names if look.of_dict else set()
            return look.shards
        if audit is None:
            return _prepare_module(self._into.value, strict).prepared_shards()
        self._once_reachable = audit.reachable_names()
        intake = take_in(_require_some(self._into.value, strict), writing=True)
        return _core.PreparedShards(intake.shards)

    def look_ahead(self) -> None:
        """Takes a Look now if none is cached, to shorten the next install. Raises no Error."""
        memo = self._memo
        if memo and memo.look is None and memo.count_miss():
            is_kept = self._is_kept(during_call=False)
            with contextlib.suppress(Error):
                memo.look = self._look(self._audit_ahead(), is_kept=is_kept)

    def prepare(self, *, strict: bool = False, during_call: bool = False) -> Write:
        """Finds the memory for one install, and changes nothing.

        Args:
            during_call: The blocking call that was given `into` is still running.
        """
        is_kept = self._is_kept(during_call=during_call)
        memo = self._memo
        if memo is None:
            return self._prepare_afresh(strict, is_kept=is_kept)
        if write := self._reuse(memo.look, is_kept=is_kept):
            memo.misses = 0
            return write
        memo.look = None
        # Taking a Look delays this install, so do it only for a destination that has been seen
        # before.
        if not self._is_described and memo.count_miss() and memo.misses > 1:
            memo.look = self._look(self._audit_ahead(is_kept=is_kept), is_kept=is_kept)
            write = self._reuse(memo.look, is_kept=is_kept)
        write = write or self._prepare_afresh(strict, is_kept=is_kept)
        memo.streams = dict(write.streams)
        return write

    def inspect(self) -> tuple[_core.ShardList, list[str]]:
        """Returns the shards to verify, and the names whose gathered FSDP copies are stale."""
        if self._is_module:
            weights = Weights(self._into.value)
            names = Names(self._into.value, weights)
            tensors, stale = names.views, names.given(weights.stale_in_fsdp1())
        else:
            tensors, stale = self._into.value, []
            _merged.check_destination(tensors)
            audit = Audit(tensors, is_kept=True)
            audit.find_left()
            audit.enforce()
        intake = take_in(tensors, writing=False)
        if storages := _fsdp2.stale_storages(intake.storages):
            memories = _holders.survey(tensors)
            stale += [name for storage in storages for name in memories[storage].names]
        return intake.shards, stale

    def ranks(self) -> list[int]:
        """Returns the global ranks that a module is sharded over.

        Empty for any other destination.
        """
        dist = sys.modules.get("torch.distributed")
        if self._is_module and dist and dist.is_available() and dist.is_initialized():
            return Weights(self._into.value).ranks()
        return []

    def names_of_lists(self) -> set[str]:
        if self._is_module:
            return set()
        return {name for name, value in self._into.value.items() if isinstance(value, list | tuple)}

    def _is_kept(self, *, during_call: bool) -> bool:
        return self._into.is_kept(during_call=during_call and self._is_callers)

    def _audit_ahead(self, *, is_kept: bool = True) -> Audit | None:
        """Records who holds a dict's memory now, without checking for faults. None for a module."""
        if self._is_module:
            return None
        audit = Audit(self._into.value, is_kept=is_kept)
        audit.remember()
        return audit

    def _look(self, audit: Audit | None, *, is_kept: bool) -> Look | None:
        streams = self._memo.streams if self._memo else {}
        if audit is None:
            return _looks.at_module(self._into.value, streams)
        return _looks.at_dict(self._into.value, audit, streams, is_kept=is_kept)

    def _reuse(self, look: Look | None, *, is_kept: bool) -> Write | None:
        if look is None or not _cuda.are_current(look.streams):
            return None
        if look.of_dict and (
            (look.of_dict.must_be_kept and not is_kept)
            or any(storage in look.storages for storage in _fsdp2.gathered_storages())
        ):
            return None
        hold = _looks.hold(look, self._into.value)
        if hold is None:
            return None
        if look.of_dict:
            _merged.check_adapted(self._into.value, look.of_dict.adapted_names)
        return Write(shards=look.shards, keeper=hold, storages=look.storages, streams=look.streams)

    def _prepare_afresh(self, strict: bool, *, is_kept: bool) -> Write:
        if self._is_module:
            return _prepare_module(self._into.value, strict)
        _merged.check_destination(self._into.value)
        audit = Audit(self._into.value, is_kept=is_kept)
        audit.find_left()
        audit.find_copies(self._once_reachable)

        def guard(missing: Collection[str]) -> contextlib.AbstractContextManager[None]:
            audit.enforce(missing)
            return contextlib.nullcontext()

        return Write.of(_require_some(self._into.value, strict), guard)


class Wanted(Destination):
    """A destination made of Wants. It has no memory, so it can be staged but never written."""

    def __init__(self, wants: Wants, memos: Memos | None) -> None:
        super().__init__({})
        self.memos = memos
        self._wants = wants

    @property
    def device(self) -> int | None:
        return self._wants._device

    def shards(self) -> list[tuple[str, _core.DType, list[int]]]:
        return self._wants._listed

    def describe(self, *, strict: bool) -> _core.PreparedShards:
        if strict and not self.shards():
            raise InvalidArgumentError(
                "nothing is wanted; give strict=False on a rank that wants none"
            )
        return self._wants._shards

    def prepare(self, *, strict: bool = False, during_call: bool = False) -> NoReturn:
        del strict, during_call
        raise InvalidArgumentError(
            "Wants have no memory to install into; stage them, then use read() or install(into)"
        )

    def names_of_lists(self) -> set[str]:
        return self._wants._names_of_lists


def destination_of(into: Any, memos: Memos | None = None) -> Destination | None:
    if isinstance(into, Wants):
        return Wanted(into, memos)
    if isinstance(into, Source):
        raise InvalidArgumentError(
            "`into` stands for a trainer, whose optimiser would undo a write; pull without it, and "
            "load the result as the trainer does a checkpoint"
        )
    return None if into is None else Destination(into, memos)


def forget_casts() -> None:
    """Clears autocast's cache, or an open `torch.autocast` block would use the old weights."""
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
    names = Names(module, weights, loading.tensors if loading else None)

    @contextlib.contextmanager
    def guard(missing: Collection[str]) -> Iterator[None]:
        with loading.around_write(names.own(missing)) if loading else contextlib.nullcontext():
            yield
        for slot in weights.slots.values():  # The shards are views, which do not lead to wrappers.
            _subclasses.forget_derived(getattr(slot.tensor, "_local_tensor", slot.tensor))
        for unit in weights.units:
            unit.refresh()
        if loading:  # The load hooks may have written memory that is not among the shards.
            _fsdp2.refresh(loading.storages())

    return Write.of(_require_some(names.views, strict), guard)


def _require_some(tensors: Mapping[str, Any], strict: bool) -> Mapping[str, Any]:
    if strict and all(_extra_state.is_unwanted(*entry) for entry in each_named(tensors)):
        raise InvalidArgumentError(
            "`into` has no tensors, so nothing would be updated; check for an iterator that was "
            "used up, or give strict=False on a rank that holds none"
        )
    return tensors
