"""Finds every live torch module. That takes tens of milliseconds, so callers keep the result."""

import collections
import gc
import sys
import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

# A loop that passes new memory at each step must not pay for a search at each step. A goal is any
# key that identifies what a search looked for.
_FRUITLESS_SEARCHES_FOR_EACH_GOAL = 4
_GOALS_REMEMBERED = 1 << 16


class ModuleSet:
    """A weak set that compares by identity, since a module may define `__eq__`."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def update(self, modules: Iterable[Any]) -> None:
        for module in modules:
            self._by_id[id(module)] = module

    def live(self) -> list[Any]:
        return [module for ref in self._by_id.valuerefs() if (module := ref()) is not None]


_frozen = ModuleSet()
# An object created just after `_frozen` was filled. While it is not frozen, neither is any module
# that `_frozen` lacks.
_witness: object = None
_thawing = threading.Lock()
_fruitless_searches: collections.Counter[Hashable] = collections.Counter()


def may_search(goal: Hashable) -> bool:
    return _fruitless_searches[goal] < _FRUITLESS_SEARCHES_FOR_EACH_GOAL


def note_fruitless(goal: Hashable) -> None:
    if len(_fruitless_searches) >= _GOALS_REMEMBERED:
        _fruitless_searches.clear()
    _fruitless_searches[goal] += 1


def live_modules() -> list[Any]:
    """Returns every module, including those that `gc.freeze()` hides from `gc.get_objects()`."""
    base = sys.modules["torch"].nn.Module
    objects = gc.get_objects()
    if gc.get_freeze_count():  # Python itself may have frozen some objects.
        witness = base if _witness is None else _witness
        if not any(found is witness for found in objects):
            objects = []
            _list_frozen(base)
    return _frozen.live() + _instances(objects, base)


def _list_frozen(base: type) -> None:
    """Adds the frozen modules to `_frozen`, by unfreezing the heap and freezing it again.

    That also freezes all newer objects, so it runs only once for each of the program's freezes.
    """
    global _witness
    gc.collect()  # Otherwise garbage would be frozen for ever.
    with _thawing:
        gc.unfreeze()
        try:
            _frozen.update(_instances(gc.get_objects(), base))
        finally:
            gc.freeze()
        _witness = []


def _instances(objects: list[Any], base: type) -> list[Any]:
    # isinstance would ask each object for its __class__, which runs proxies' code.
    return [found for found in objects if issubclass(type(found), base)]
