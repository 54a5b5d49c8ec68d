"""What a client remembers of a destination from one step to the next. None of it keeps a tensor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rdmad import _core

_DESTINATIONS_REMEMBERED = 4
_MOST_MISSES_BETWEEN_LOOKS = 64


class Storages:
    """A set of storages that does not keep them. It is right for as long as they all live."""

    def __init__(self, storages: Iterable[Any]) -> None:
        self._ids = frozenset(map(id, storages))

    def __contains__(self, storage: object) -> bool:
        return id(storage) in self._ids


@dataclass(frozen=True, kw_only=True)
class DictLook:
    """What only a look at a dict depends on, or finds."""

    revision: int  # Of the audits' histories.
    must_be_kept: bool
    reachable_names: set[str]
    adapted_names: list[str]


@dataclass(frozen=True, kw_only=True)
class Look:
    """A look at a destination that found no fault. It stands for as long as `watch` holds."""

    watch: _core.Watch
    shards: _core.PreparedShards
    storages: Storages
    streams: dict[int, int]
    of_dict: DictLook | None


class Memo:
    """For one destination.

    Attributes:
        streams: Those of the last install, by device. The next is likely to use them too.
        misses: How often a look was wanted since one last served an install.
    """

    def __init__(self) -> None:
        self.look: Look | None = None
        self.streams: dict[int, int] = {}
        self.misses = 0

    def count_miss(self) -> bool:
        """Returns whether to take a look. That is wasted on memory that moves at every step."""
        self.misses += 1
        return self.misses.bit_count() == 1 or self.misses % _MOST_MISSES_BETWEEN_LOOKS == 0


class Memos:
    """For the destinations that were used last. Thread-safe."""

    def __init__(self) -> None:
        self._by_id: dict[int, Memo] = {}  # The last to be used is last.

    def of(self, destination: Any) -> Memo:
        """A new object may get the memo of a dead one, whose watch then tells them apart."""
        memo = self._by_id.pop(id(destination), None) or Memo()
        self._by_id[id(destination)] = memo
        for key in list(self._by_id)[:-_DESTINATIONS_REMEMBERED]:
            self._by_id.pop(key, None)
        return memo

    def clear(self) -> None:
        self._by_id.clear()
