"""Finds the entries of a dict whose memory no model computes with (CURRENT).

A write there would be lost. The memory may be a *copy*, which never was the model's, or it may have
been *left*: the model has since moved to other memory.

A dict does not say which model it came from. Reference counts cheaply show which memory nobody else
can reach, and which somebody has let go of. The heap is searched for the owners of a new dict's
memory, and after that only when something has changed.
"""

import warnings
import weakref
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rdmad import _extra_state, _fsdp2, _heap, _holders
from rdmad._census import Inventory, Owner, Search
from rdmad._errors import InvalidArgumentError, UsageWarning
from rdmad._holders import Memory
from rdmad._report import _depth_of_caller

_NAMES_LISTED = 3

_LEFT = (
    "is in memory that the model has since left, as by model.to(), `param.data = ...` or a new "
    "submodule; give the module itself, or a fresh state_dict(), or clone the tensors if they are "
    "meant as your own buffers"
)
_COPY = (
    "is a copy that nobody keeps, so the model would never see what is written to it; give the "
    "module itself, or keep the dict and pass it to load_state_dict"
)
_GATHERED = (
    "is a copy that FSDP has gathered, and will drop at its next reshard; give the module itself, "
    "or its state_dict()"
)
_FLATTENED = (
    "is flattened by FSDP1, which may be computing with a gathered copy; give the module itself"
)


@dataclass
class _History:
    holders: int
    was_resizable: bool
    owner: Owner | None = None
    # The model from which the entry's name leads to `owner`.
    model: "weakref.ref[Any] | None" = None
    is_callers: bool = False  # No module had it at first, so a module that has it is borrowing.
    is_traced: bool = False  # Its origin among the modules' tensors has been looked for.
    is_stray: bool = False  # No origin was found, though a module has a similar tensor.
    # Remembered, because a refusal's traceback holds the tensors and would hide the fault next
    # time.
    fault: str = ""


_histories: "weakref.WeakKeyDictionary[Any, _History]" = weakref.WeakKeyDictionary()
_revision = 0


def revision() -> int:
    """Returns a number that changes when an audit learns something that may affect other dicts."""
    return _revision


def _revise() -> None:
    global _revision
    _revision += 1


class Audit:
    """Checks whether a write to a dict would reach a model.

    Create it before any ShardList of the same tensors, which would change their reference counts.
    Whatever it reads of a dict that `is_settled`, `Watcher` must watch.

    Args:
        is_kept: Whether the caller can still reach the dict itself.
    """

    def __init__(self, tensors: Mapping[str, Any], *, is_kept: bool) -> None:
        self._tensors = tensors
        self._is_kept = is_kept
        self._is_state_dict = hasattr(tensors, "_metadata")
        self._search = Search()
        self._shards_by_copy = _fsdp2.shards_by_copy()
        self._faults: dict[str, str] = {}
        self._kept_copies: list[str] = []
        self._memories = _holders.survey(tensors)
        self._holders = {memory: memory.strangers() for memory in self._memories.values()}
        self._unreachable = self._find_unreachable()
        self._meet([memory for memory in self._holders if memory.storage not in _histories])

    def remember(self) -> None:
        """Notes who holds the memory now, so that a later audit sees who has let go."""
        for memory, holders in self._holders.items():
            history = _histories[memory.storage]
            history.holders = max(history.holders, holders)

    def find_left(self) -> None:
        """Finds memory that its parameter has moved out of."""
        for memory, holders in self._holders.items():
            history = _histories[memory.storage]
            if history.fault and self._still_applies(memory, history):
                self._blame(memory, history.fault)
            elif memory.is_left or self._is_left(memory, history):
                self._blame(memory, _LEFT)
            else:
                if holders < history.holders:
                    _revise()
                history.holders, history.fault = holders, ""
        if self._is_state_dict and not self._faults:
            self._find_left_unseen()

    def reachable_names(self) -> set[str]:
        unreachable = set(self._unreachable)
        return {name for m in self._holders if m not in unreachable for name in m.names}

    def find_copies(self, once_reachable: Container[str]) -> None:
        """Finds memory that never was the model's own.

        Args:
            once_reachable: Names that an earlier audit found not to be copies. No hook copies them,
                so the caller chose what they hold now.
        """
        for storage in _fsdp2.gathered_storages() if self._memories else ():
            if storage in self._memories:
                self._blame(self._memories[storage], _GATHERED)
        for memory in self._holders:
            if memory.is_flattened:
                self._blame(memory, _FLATTENED)
        if self._is_kept and self._is_state_dict:
            strays = [
                m for m, n in self._holders.items() if not n and _histories[m.storage].is_stray
            ]
            copies = dict.fromkeys(self._unreachable + strays)
            self._kept_copies = [n for m in copies for n in m.names if n not in once_reachable]
        elif not self._is_kept and self._unreachable:
            if self._is_state_dict or self._stands_for_a_model():
                for memory in self._unreachable:
                    self._blame(memory, _COPY)

    def enforce(self, unwritten: Collection[str] = ()) -> None:
        """Raises or warns about what was found, except for the names in `unwritten`."""
        skipped = set(unwritten)
        if names := [name for name in self._faults if name not in skipped]:
            fault = self._faults[names[0]]
            alike = [name for name in names if self._faults[name] is fault]
            raise InvalidArgumentError(f"{_subject(alike)} {fault}")
        if names := [name for name in self._kept_copies if name not in skipped]:
            warnings.warn(
                f"{_subject(names)} is a copy in this state_dict(), or memory that its model has "
                "left, so no model sees what is written to it before load_state_dict; give the "
                "module itself, as in pull(name, into=module), and no such step is needed",
                UsageWarning,
                stacklevel=_depth_of_caller(),
            )

    def has_seen(self, storages: Iterable[Any]) -> bool:
        return all(storage in self._memories for storage in storages)

    def has_own_buffers(self) -> bool:
        return any(self._is_own_buffer(_histories[storage]) for storage in self._memories)

    def owner_of(self, storage: Any) -> "tuple[Owner, weakref.ref[Any] | None] | None":
        """Returns where a module keeps this storage, and in which model, or None."""
        history = _histories[storage]
        if history.owner is None or self._is_own_buffer(history):
            return None
        return history.owner, history.model

    def is_settled(self, *, is_kept: bool) -> bool:
        """Whether every storage is either the caller's own and reachable, or still its owner's.

        If so, only the merged layers, FSDP2's copies and the owners' places in their models are
        left to check. This makes no search, and changes no history.
        """
        alone = []
        for storage, memory in self._memories.items():
            history = _histories[storage]
            if history.fault or history.is_stray or memory.is_left or memory.is_flattened:
                return False
            if not self._is_own_buffer(history):
                tensor = history.owner.tensor(self._shards_by_copy) if history.owner else None
                if storage not in _holders.storages_of(tensor):
                    return False
            elif not is_kept and not memory.strangers():
                alone.append(memory)
        if not alone:
            return True
        referred = _holders.referred_to(self._tensors, [n for m in alone for n in m.names])
        return not any(referred.isdisjoint(memory.names) for memory in alone)

    def _is_own_buffer(self, history: _History) -> bool:
        return history.is_callers and not self._is_state_dict

    def _find_unreachable(self) -> list[Memory]:
        """Returns the memory that only the dict leads to.

        If the dict has Parameters themselves, also records a module's reference as a holder.
        """
        has_parameters = any(memory.is_parameter for memory in self._holders)
        if self._is_kept and not self._is_state_dict and not has_parameters:
            return []
        alone = [memory for memory, strangers in self._holders.items() if not strangers]
        if not alone:
            return []
        referred = _holders.referred_to(self._tensors, [n for m in alone for n in m.names])
        unreachable = []
        for memory in alone:
            name = memory.names[0]
            if not referred.isdisjoint(memory.names):
                self._holders[memory] = int(has_parameters)
            elif (
                not memory.other_users()
                and memory.is_private()
                and not _extra_state.is_serialised(name, self._tensors[name])
            ):
                unreachable.append(memory)
        return unreachable

    def _meet(self, new: list[Memory]) -> None:
        """Records the owners of new memory now, while their modules can still be found."""
        if not new:
            return
        alone = [name for memory in new if not self._holders[memory] for name in memory.names]
        referred = _holders.referred_to(self._tensors, alone)
        unknown = []
        for memory in new:
            history = _History(self._holders[memory], memory.storage.resizable())
            _histories[memory.storage] = history
            if history.holders or memory.other_users() or not referred.isdisjoint(memory.names):
                history.owner = self._search.known().owner_of(memory.storage)
                if history.owner is None:
                    unknown.append(memory)
            history.is_callers = not (history.owner or history.holders or self._is_state_dict)
        # If something else holds the memory, only a search tells whether that is a model.
        is_held = any(self._holders[memory] for memory in unknown)
        if is_held or (unknown and _heap.may_search(_goal("owners", unknown))):
            self._find_owners(unknown)
        for memory in new:
            if (history := _histories[memory.storage]).owner:
                history.model = self._search.model_of(memory.storage, memory.names)

    def _find_owners(self, unknown: list[Memory]) -> None:
        for memory in unknown:
            history = _histories[memory.storage]
            history.owner = self._search.owner_of(memory.storage)
            history.is_callers = history.owner is None and not self._is_state_dict
        if ownerless := [memory for memory in unknown if not _histories[memory.storage].owner]:
            _heap.note_fruitless(_goal("owners", ownerless))

    def _still_applies(self, memory: Memory, history: _History) -> bool:
        """Whether an earlier fault still holds. A model may return to memory that it had left."""
        if history.fault is _COPY:
            return True
        if self._is_own_buffer(history):
            return False
        return self._search.owner_of(memory.storage) is None

    def _is_left(self, memory: Memory, history: _History) -> bool:
        """Whether a module had this memory, and none has it now."""
        if self._is_own_buffer(history):
            return False
        successor = history.owner.tensor(self._shards_by_copy) if history.owner else None
        storages = [] if successor is None else _holders.storages_of(successor)
        if memory.storage in storages:
            return self._is_cut_off(memory, history)
        holders = self._holders[memory]
        # Offloading hooks leave a meta tensor in the module, and keep the memory to compute with.
        has_moved = bool(storages) and not (holders and storages[0].device.type == "meta")
        # An optimizer goes on holding the parameters of a module that was replaced.
        is_orphan = history.owner is not None and history.owner.module() is None
        if not (has_moved or is_orphan) and (holders >= history.holders or history.is_traced):
            return False
        if owner := self._search.owner_of(memory.storage):
            history.owner = owner
            history.model = self._search.model_of(memory.storage, memory.names)
            return False
        # One fault is enough, and each further check scans every module.
        if has_moved or self._faults:
            return True
        census, name = self._search.census(), memory.names[0]
        # An array from `numpy()` holds the storage too, and makes it unresizable.
        was_an_array = not history.owner and history.was_resizable != memory.storage.resizable()
        is_unused = is_orphan or not (holders or was_an_array)
        if is_unused and census.has_lookalike(name, self._tensors[name]):
            return True
        if census.has_origin_of(self._aliases([memory])):
            return True
        history.owner, history.is_callers, history.is_traced = None, not self._is_state_dict, True
        return False

    def _is_cut_off(self, memory: Memory, history: _History) -> bool:
        """Whether the owner was removed from its model, and no other model has it by that name."""
        model = history.model() if history.model else None
        if not history.owner or model is None or self._search.is_within(history.owner, model):
            return False
        if owner := Inventory(model.modules()).owner_of(memory.storage):
            history.owner = owner
            return False
        if not self._search.census().path_to(memory.storage, memory.names):
            return True
        history.model = self._search.model_of(memory.storage, memory.names)
        return False

    def _find_left_unseen(self) -> None:
        """Finds a state dict's memory that the model had left before any call saw the dict."""
        refused = set() if self._is_kept else set(self._unreachable)  # These are refused as copies.
        histories = {m: _histories[m.storage] for m in self._holders if m not in refused}
        unseen = [
            memory
            for memory, history in histories.items()
            if not (history.owner or history.is_traced or history.is_callers)
        ]
        if not unseen:
            return
        may_search = _heap.may_search(_goal("origins", unseen))
        modules = self._search.census() if may_search else self._search.known()
        for memory in unseen:
            histories[memory].owner = modules.owner_of(memory.storage)
        unseen = [memory for memory in unseen if histories[memory].owner is None]
        if not unseen:
            return
        if modules.has_origin_of(self._aliases(unseen)):
            self._blame(next(m for m in unseen if modules.has_origin_of(self._aliases([m]))), _LEFT)
            return
        _heap.note_fruitless(_goal("origins", unseen))
        for memory in unseen:
            name, history = memory.names[0], histories[memory]
            history.is_traced = True
            is_like = modules.has_lookalike(name, self._tensors[name])
            history.is_stray = is_like and memory.storage.nbytes() > 0

    def _stands_for_a_model(self) -> bool:
        """Whether a plain dict is meant for a model, and is not scratch memory for a trial pull."""
        if any(self._holders.values()):
            return True
        values = {name: self._tensors[name] for m in self._unreachable for name in m.names}
        if any(map(_is_made_by_fsdp1, values.values())):
            return True
        if not _heap.may_search(_goal("lookalikes", self._unreachable)):
            return False
        if any(self._search.census().has_lookalike(*entry) for entry in values.items()):
            return True
        _heap.note_fruitless(_goal("lookalikes", self._unreachable))
        return False

    def _aliases(self, memories: list[Memory]) -> list[Any]:
        names = [name for memory in memories for name in memory.names]
        return [t for name in names for t in _holders.plain_tensors(name, self._tensors[name])]

    def _blame(self, memory: Memory, fault: str) -> None:
        if fault in (_LEFT, _COPY):
            history = _histories[memory.storage]
            history.fault = history.fault or fault
            _revise()
        for name in memory.names:
            self._faults.setdefault(name, fault)


def _goal(purpose: str, memories: list[Memory]) -> int:
    return hash((purpose, *((memory.names[0], memory.storage.nbytes()) for memory in memories)))


def _is_made_by_fsdp1(value: Any) -> bool:
    return type(value).__name__ == "ShardedTensor" or hasattr(value, "_has_been_cloned")


def _subject(names: list[str]) -> str:
    others = [repr(name) for name in names[1:_NAMES_LISTED]]
    if len(names) > _NAMES_LISTED:
        others.append(f"{len(names) - _NAMES_LISTED} more")
    return f"tensor {names[0]!r}" + (f" (like {', '.join(others)})" if others else "")
