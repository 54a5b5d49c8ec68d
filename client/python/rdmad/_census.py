"""Every live module's tensors, found by a search of the heap.

That takes tens of milliseconds, so it only settles what reference counts have put in doubt.
"""

import gc
import sys
import weakref
from typing import Any, NamedTuple

from rdmad._errors import InvalidArgumentError
from rdmad._holders import plain_tensors


class Owner(NamedTuple):
    """Where a module keeps a tensor. A weak reference to the tensor would break `swap_tensors`."""

    module: "weakref.ref[Any]"
    key: str

    def storages(self) -> list[Any]:
        tensor = getattr(self.module(), self.key, None)
        try:
            return [part.untyped_storage() for part in plain_tensors(self.key, tensor)]
        except (InvalidArgumentError, RuntimeError, ValueError):  # Quantised, sparse or lazy.
            return []


class Census:
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._owners: dict[Any, Owner] = {}
        self._tensors: list[Any] = []
        self._looks: set[tuple[str, tuple[int, ...]]] = set()
        base = torch.nn.Module
        # isinstance would ask each object for its __class__, which runs proxies' code.
        for module in [found for found in gc.get_objects() if issubclass(type(found), base)]:
            tables = vars(module).get("_parameters", {}), vars(module).get("_buffers", {})
            for key, tensor in [entry for table in tables for entry in table.items()]:
                owner = Owner(weakref.ref(module), key)
                if storages := owner.storages():
                    self._owners |= dict.fromkeys(storages, owner)
                    self._looks.add((key, tuple(tensor.shape)))
                    self._tensors.append(tensor)

    def owner_of(self, storage: Any) -> Owner | None:
        return self._owners.get(storage)

    def has_lookalike(self, name: str, value: Any) -> bool:
        """Whether a module has a tensor of that shape, under the last word of that name."""
        return (name.rpartition(".")[2], tuple(getattr(value, "shape", ()))) in self._looks

    def has_origin_of(self, aliases: list[Any]) -> bool:
        """Whether any of these was detached from a module's tensor.

        The two then share a count of writes, even once `.data` has been given other memory.
        """
        aliases = [alias for alias in aliases if not alias.is_inference()]
        watched = [tensor for tensor in self._tensors if not tensor.is_inference()]
        before = [tensor._version for tensor in watched]
        for alias in aliases:  # They are about to be written, or refused.
            self._torch.autograd.graph.increment_version(alias)
        return any(tensor._version != n for tensor, n in zip(watched, before, strict=True))
