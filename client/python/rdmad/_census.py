"""Finds which torch module owns a tensor's storage."""

import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rdmad import _fsdp2, _heap
from rdmad._holders import storages_of


class Owner(NamedTuple):
    """Where a module keeps a tensor. A weak reference to the tensor would break `swap_tensors`."""

    module: "weakref.ref[Any]"
    table: str
    key: str

    def tensor(self, shards_by_copy: Mapping[int, Any]) -> Any:
        """Returns the tensor that is there now, or None. For a gathered FSDP2 copy, its shard."""
        module = self.module()
        table = None if module is None else vars(module).get(self.table)
        tensor = table.get(self.key) if isinstance(table, dict) else None
        return shards_by_copy.get(id(tensor), tensor)


class Inventory:
    """An index of the parameters and buffers of some modules, by storage."""

    def __init__(self, modules: Iterable[Any]) -> None:
        self._torch = sys.modules["torch"]
        self._owners: dict[Any, Owner] = {}
        self._tensors: list[Any] = []
        self._looks: set[tuple[str, tuple[int, ...]]] = set()
        # By a child's id, and its name in the parent.
        self._parents: dict[tuple[int, str], Any] = {}
        shards_by_copy = _fsdp2.shards_by_copy()
        for module in modules:
            for key, child in list(vars(module).get("_modules", {}).items()):
                self._parents[id(child), key] = module
            for table in ("_parameters", "_buffers"):
                for key, tensor in list(vars(module).get(table, {}).items()):
                    owner = Owner(weakref.ref(module), table, key)
                    self._add(owner, shards_by_copy.get(id(tensor), tensor))

    def owner_of(self, storage: Any) -> Owner | None:
        return self._owners.get(storage)

    def path_to(self, storage: Any, names: Iterable[str]) -> list[Any]:
        """Returns the modules from a model down to the storage's owner, along one of `names`."""
        owner = self.owner_of(storage)
        for *words, key in (name.split(".") for name in names):
            path = [owner.module() if owner and owner.key == key else None]
            while words and path[0] is not None:
                path.insert(0, self._parents.get((id(path[0]), words.pop())))
            if path[0] is not None:
                return path
        return []

    def has_lookalike(self, name: str, value: Any) -> bool:
        """Whether some module has a tensor of `value`'s shape, under the last word of `name`."""
        return (name.rpartition(".")[2], tuple(getattr(value, "shape", ()))) in self._looks

    def has_origin_of(self, aliases: list[Any]) -> bool:
        """Whether any of `aliases` was detached from one of the modules' tensors.

        A detached tensor shares its origin's version counter, even after the origin's `.data` has
        been replaced. So this increments the aliases' counters, and sees whose counter moves.
        """
        aliases = [alias for alias in aliases if not alias.is_inference()]
        watched = [tensor for tensor in self._tensors if not tensor.is_inference()]
        before = [tensor._version for tensor in watched]
        for alias in aliases:  # Harmless: they are about to be written, or refused.
            self._torch.autograd.graph.increment_version(alias)
        return any(tensor._version != n for tensor, n in zip(watched, before, strict=True))

    def _add(self, owner: Owner, tensor: Any) -> None:
        if storages := storages_of(tensor):
            self._owners |= dict.fromkeys(storages, owner)
            self._tensors.append(tensor)
            if not tensor.is_nested and all(type(size) is int for size in tensor.shape):
                self._looks.add((owner.key, tuple(tensor.shape)))


class Census(Inventory):
    """An Inventory of every live module, found by searching the heap."""

    def __init__(self) -> None:
        super().__init__(_heap.live_modules())


_past_owners = _heap.ModuleSet()


class Search:
    """Finds owners at one moment: first among earlier dicts' owners, and then in the heap."""

    def __init__(self) -> None:
        self._known: Inventory | None = None
        self._census: Census | None = None
        self._members: dict[int, set[int]] = {}

    def known(self) -> Inventory:
        """Returns the fullest inventory that needs no further search of the heap."""
        if self._census:
            return self._census
        self._known = self._known or Inventory(_past_owners.live())
        return self._known

    def census(self) -> Census:
        self._census = self._census or Census()
        return self._census

    def owner_of(self, storage: Any) -> Owner | None:
        owner = self.known().owner_of(storage) or self.census().owner_of(storage)
        if owner:
            _past_owners.update(module for module in [owner.module()] if module is not None)
        return owner

    def model_of(self, storage: Any, names: Iterable[str]) -> "weakref.ref[Any] | None":
        """Returns the known module whose state dict has this storage under one of `names`."""
        path = self.known().path_to(storage, names)
        _past_owners.update(path)
        return weakref.ref(path[0]) if path else None

    def is_within(self, owner: Owner, model: Any) -> bool:
        if id(model) not in self._members:
            self._members[id(model)] = set(map(id, model.modules()))
        return id(owner.module()) in self._members[id(model)]
