"""What a client caches about a destination from step to step. None of it keeps a tensor alive."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rdmad import _core

# A loop pulls into only a few destinations, and each Memo grows with the number of tensors.
_DESTINATIONS_REMEMBERED = 4
_MOST_MISSES_BETWEEN_LOOKS = 64


class Storages:
    """A set of storages that does not keep them alive. It is valid only while they all live."""

    def __init__(self, storages: Iterable[Any]) -> None:
        self._ids = frozenset(map(id, storages))

    def __contains__(self, storage: object) -> bool:
        return id(storage) in self._ids


@dataclass(frozen=True, kw_only=True)
class DictLook:
    """The parts of a Look that apply only to a dict."""

    revision: int  # `_lost_writes.revision()` when the Look was taken.
    must_be_kept: bool
    reachable_names: set[str]
    adapted_names: list[str]


@dataclass(frozen=True, kw_only=True)
class Look:
    """The cached result of checking a destination and finding no fault.

    Valid while `watch` holds.
    """

    watch: _core.Watch
    shards: _core.PreparedShards
    storages: Storages
    streams: dict[int, int]
    of_dict: DictLook | None


class Memo:
    """The cache for one destination.

    Attributes:
        streams: The last install's CUDA streams, by device. The next is likely to use them too.
        misses: How many times a Look was lacking since one last served an install.
    """

    def __init__(self) -> None:
        self.look: Look | None = None
        self.streams: dict[int, int] = {}
        self.misses = 0

    def count_miss(self) -> bool:
        """Counts a miss, and returns whether to take a new Look.

        It backs off exponentially, because a Look is wasted on memory that moves at every step.
        """
        self.misses += 1
        return self.misses.bit_count() == 1 or self.misses % _MOST_MISSES_BETWEEN_LOOKS == 0


class Memos:
    """The Memos of the most recently used destinations. Thread-safe."""

    def __init__(self) -> None:
        self._by_id: dict[int, Memo] = {}  # The most recently used is last.

    def of(self, destination: Any) -> Memo:
        """Finds a Memo by id. If a new object reuses a dead one's id, the watch notices."""
        memo = self._by_id.pop(id(destination), None) or Memo()
        self._by_id[id(destination)] = memo
        for key in list(self._by_id)[:-_DESTINATIONS_REMEMBERED]:
            self._by_id.pop(key, None)
        return memo

    def clear(self) -> None:
        self._by_id.clear()
