"""Builds a `Look`: the cached result of finding and checking a destination's memory.

Each function builds its watch first, then reads the destination, and then checks the watch. So a
change that another thread makes meanwhile cannot leave a stale Look.
"""

from collections.abc import Callable, Mapping
from typing import Any

from rdmad import _core, _extra_state, _fsdp2, _lost_writes, _merged
from rdmad._intake import Intake, take_in
from rdmad._lost_writes import Audit
from rdmad._memo import DictLook, Look, Storages
from rdmad._module import Weights
from rdmad._naming import Names
from rdmad._watcher import UnwatchableError, Watcher


def at_module(module: Any, streams: dict[int, int]) -> Look | None:
    def look() -> Look:
        watcher = Watcher(module)
        watcher.add_module(module)
        watch = watcher.seal(module)
        weights = Weights(module, for_install=True)
        if weights.needs_load or weights.units or weights.has_adapters:
            raise UnwatchableError
        return _make(watch, _take_in(Names(module, weights).views, streams), None)

    return _if_it_stands(look, module)


def at_dict(
    tensors: Mapping[str, Any], audit: Audit, streams: dict[int, int], *, is_kept: bool
) -> Look | None:
    def look() -> Look:
        revision = _lost_writes.revision()
        watcher = Watcher(tensors)
        has_own_buffers = audit.has_own_buffers()
        watcher.add_dict(tensors, audit, count_references=has_own_buffers and not is_kept)
        watch = watcher.seal(tensors)
        if not audit.is_settled(is_kept=is_kept):
            raise UnwatchableError
        intake = _take_in(tensors, streams)
        if not audit.has_seen(intake.storages):
            raise UnwatchableError
        of_dict = DictLook(
            revision=revision,
            must_be_kept=has_own_buffers and is_kept,
            reachable_names=audit.reachable_names(),
            adapted_names=_merged.adapted_names(tensors),
        )
        return _make(watch, intake, of_dict)

    return _if_it_stands(look, tensors)


def hold(look: Look, destination: Any) -> _core.Hold | None:
    """Returns a Hold on the destination's memory, or None if anything has changed since `look`."""
    if look.of_dict and look.of_dict.revision != _lost_writes.revision():
        return None
    return look.watch.check(destination, _fsdp2.shards_by_copy())


def _take_in(tensors: Mapping[str, Any], streams: dict[int, int]) -> Intake:
    if all(_extra_state.is_unwanted(str(name), value) for name, value in tensors.items()):
        raise UnwatchableError  # Whether an empty destination is an error depends on `strict`.
    return take_in(tensors, writing=True, streams=streams)


def _make(watch: _core.Watch, intake: Intake, of_dict: DictLook | None) -> Look:
    if intake.wrappers:
        raise UnwatchableError
    return Look(
        watch=watch,
        shards=_core.PreparedShards(intake.shards),
        storages=Storages(intake.storages),
        streams=dict(intake.streams),
        of_dict=of_dict,
    )


def _if_it_stands(take: Callable[[], Look], destination: Any) -> Look | None:
    try:
        look = take()
    except Exception:
        # A Look is only a cache. If the destination has a fault, the install itself reports it.
        return None
    return look if hold(look, destination) else None
