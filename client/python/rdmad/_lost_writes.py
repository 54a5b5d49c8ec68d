"""Finds the entries of a dict whose memory no model computes with (CURRENT).

A dict does not say which model it came from. Reference counts show what is out of everyone's reach
and what somebody has let go, at little cost. The heap is searched only when they leave a doubt.
"""

import collections
import warnings
import weakref
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import Any

from rdmad import _extra_state, _fsdp2, _holders
from rdmad._census import Census, Owner
from rdmad._errors import InvalidArgumentError, UsageWarning
from rdmad._holders import Memory
from rdmad._report import _depth_of_caller

_NAMES_LISTED = 3
# A loop that makes a new dict at each step must not pay for a search at each.
_SEARCHES_FOR_EACH_DICT = 4
_DICTS_REMEMBERED = 256

_LEFT = (
    "is in memory that the model has since left, as by model.to() or `param.data = ...`; give the "
    "module itself, or a fresh state_dict()"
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
    owner: Owner | None = None
    is_ownerless: bool = False  # A search showed that it never was a module's.
    fault: str = ""  # The traceback of a refusal holds the tensors, which would hide it next time.


_histories: "weakref.WeakKeyDictionary[Any, _History]" = weakref.WeakKeyDictionary()
_fruitless_searches: collections.Counter[int] = collections.Counter()


class Audit:
    """What a write to a dict would reach. Make it before any ShardList of the same tensors.

    Args:
        is_kept: Whether the caller can still reach the dict itself.
    """

    def __init__(self, tensors: Mapping[str, Any], *, is_kept: bool) -> None:
        self._tensors = tensors
        self._is_kept = is_kept
        self._is_state_dict = hasattr(tensors, "_metadata")
        self._census: Census | None = None
        self._faults: dict[str, str] = {}
        self._kept_copies: list[str] = []
        self._memories = _holders.survey(tensors)
        self._holders = {memory: memory.strangers() for memory in self._memories.values()}
        self._unreachable = self._find_unreachable()

    def remember(self) -> None:
        """Notes who holds the memory now, so that a later audit sees who has let go."""
        for memory, holders in self._holders.items():
            if holders:
                history = _histories.setdefault(memory.storage, _History(holders))
                history.holders = max(history.holders, holders)

    def find_left(self) -> None:
        """Finds memory that its parameter has moved out of."""
        for memory, holders in self._holders.items():
            history = _histories.get(memory.storage)
            if history is not None and history.fault and self._still_applies(memory, history):
                self._blame(memory, history.fault)
            elif memory.is_left or (
                history is not None and holders < history.holders and self._is_left(memory, history)
            ):
                self._blame(memory, _LEFT)
            elif history is not None:
                history.holders, history.fault = holders, ""
            elif holders:
                _histories[memory.storage] = _History(holders)

    def reachable_names(self) -> set[str]:
        unreachable = set(self._unreachable)
        return {name for m in self._holders if m not in unreachable for name in m.names}

    def find_copies(self, once_reachable: Container[str]) -> None:
        """Finds memory that never was the model's own.

        Args:
            once_reachable: No hook copies these names, so the caller chose what they now hold.
        """
        for storage in _fsdp2.gathered_storages() if self._memories else ():
            if storage in self._memories:
                self._blame(self._memories[storage], _GATHERED)
        for memory in self._holders:
            if memory.is_flattened:
                self._blame(memory, _FLATTENED)
        if not self._unreachable:
            return
        if not self._is_kept:
            if self._is_state_dict or self._stands_for_a_model():
                for memory in self._unreachable:
                    self._blame(memory, _COPY)
        elif self._is_state_dict and not self._find_left_unseen():
            self._kept_copies = [
                n for m in self._unreachable for n in m.names if n not in once_reachable
            ]

    def enforce(self, unwritten: Collection[str] = ()) -> None:
        """Raises or warns for what was found, other than the names that will be left alone."""
        skipped = set(unwritten)
        if names := [name for name in self._faults if name not in skipped]:
            fault = self._faults[names[0]]
            alike = [name for name in names if self._faults[name] is fault]
            raise InvalidArgumentError(f"{_subject(alike)} {fault}")
        if names := [name for name in self._kept_copies if name not in skipped]:
            warnings.warn(
                f"{_subject(names)} is a copy in this state_dict(), so no model sees what is "
                "written to it before load_state_dict; give the module itself, as in "
                "pull(name, into=module), and no such step is needed",
                UsageWarning,
                stacklevel=_depth_of_caller(),
            )

    def _find_unreachable(self) -> list[Memory]:
        """The memory that only the dict leads to. Counts a module's hold on its own objects too."""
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

    def _still_applies(self, memory: Memory, history: _History) -> bool:
        """A model may come back to memory that it left."""
        return history.fault is _COPY or self._search().owner_of(memory.storage) is None

    def _is_left(self, memory: Memory, history: _History) -> bool:
        """Whether the holder that has let go was a module."""
        if history.is_ownerless:
            return False
        if history.owner is not None and memory.storage in history.owner.storages():
            return False
        census = self._search()
        if owner := census.owner_of(memory.storage):
            history.owner = owner
            return False
        if self._faults:  # One proof will do, and each takes a pass over every module.
            return True
        name = memory.names[0]
        # An array that NumPy made of a tensor holds it too, and leaves it unable to resize.
        is_abandoned = not self._holders[memory] and memory.storage.resizable()
        if is_abandoned and census.has_lookalike(name, self._tensors[name]):
            return True
        history.is_ownerless = not census.has_origin_of(self._aliases([memory]))
        return not history.is_ownerless

    def _find_left_unseen(self) -> bool:
        """Finds whether the model left this memory before any call had seen it there."""
        unseen = [memory for memory in self._unreachable if memory.storage not in _histories]
        if not unseen or not self._may_search():
            return False
        census = self._search()
        if census.has_origin_of(self._aliases(unseen)):
            self._blame(next(m for m in unseen if census.has_origin_of(self._aliases([m]))), _LEFT)
            return True
        self._note_fruitless()
        _histories.update({memory.storage: _History(0) for memory in unseen})
        return False

    def _stands_for_a_model(self) -> bool:
        """Whether a plain dict is meant for a model, and is not scratch memory for a trial pull."""
        if any(self._holders.values()):
            return True
        values = {name: self._tensors[name] for m in self._unreachable for name in m.names}
        if any(map(_is_made_by_fsdp1, values.values())):
            return True
        if not self._may_search():
            return False
        if any(self._search().has_lookalike(name, value) for name, value in values.items()):
            return True
        self._note_fruitless()
        return False

    def _aliases(self, memories: list[Memory]) -> list[Any]:
        names = [name for memory in memories for name in memory.names]
        return [t for name in names for t in _holders.plain_tensors(name, self._tensors[name])]

    def _search(self) -> Census:
        self._census = self._census or Census()
        return self._census

    def _may_search(self) -> bool:
        return _fruitless_searches[self._signature()] < _SEARCHES_FOR_EACH_DICT

    def _note_fruitless(self) -> None:
        if len(_fruitless_searches) >= _DICTS_REMEMBERED:
            _fruitless_searches.clear()
        _fruitless_searches[self._signature()] += 1

    def _signature(self) -> int:
        return hash((self._is_kept, *((m.names[0], m.storage.nbytes()) for m in self._unreachable)))

    def _blame(self, memory: Memory, fault: str) -> None:
        if fault in (_LEFT, _COPY):
            history = _histories.setdefault(memory.storage, _History(0))
            history.fault = history.fault or fault
        for name in memory.names:
            self._faults.setdefault(name, fault)


def _is_made_by_fsdp1(value: Any) -> bool:
    return type(value).__name__ == "ShardedTensor" or hasattr(value, "_has_been_cloned")


def _subject(names: list[str]) -> str:
    others = [repr(name) for name in names[1:_NAMES_LISTED]]
    if len(names) > _NAMES_LISTED:
        others.append(f"{len(names) - _NAMES_LISTED} more")
    return f"tensor {names[0]!r}" + (f" (like {', '.join(others)})" if others else "")
