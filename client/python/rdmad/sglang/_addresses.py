"""Keeps a layer's tensors where CUDA graphs will look for them, though a reload makes new ones."""

from collections.abc import Iterator
from typing import Any

import torch

from rdmad._errors import DataLossError
from rdmad.sglang._layers import list_helpers

_TORCHS = ("_parameters", "_buffers")  # Their entries are seen one by one.
_DEPTH = 4  # A kernel's wrapper may have a storage object, which has the tensor.


class Addresses:
    """Of the tensors that a module has now, and those of the objects that convert it."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._before = [dict(table) for table in self._list_tables()]
        # A parameter may be given other memory.
        values = (value for table in self._before for value in table.values())
        self._memory = {id(v): v.detach() for v in values if isinstance(v, torch.Tensor)}

    def restore(self) -> None:
        """Copies whatever has been replaced into the old tensors, and puts those back."""
        for table, before in zip(self._list_tables(), self._before, strict=False):
            for key in table.keys() & before.keys():
                old, new = before[key], table[key]
                if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
                    memory = self._memory[id(old)]
                    self._copy(key, [memory], [new])
                    if not old.is_set_to(memory):
                        old.data = memory
                    table[key] = old
                elif new is not old and key not in _TORCHS and (held := list(_find(old))):
                    self._copy(key, held, list(_find(new)))
                    table[key] = old

    def _list_tables(self) -> list[dict[str, Any]]:
        module = self._module
        owners = module, *list_helpers(module)
        return [module._parameters, module._buffers, *(owner.__dict__ for owner in owners)]

    def _copy(self, key: str, olds: list[Any], news: list[Any]) -> None:
        if [(t.dtype, t.shape) for t in olds] != [(t.dtype, t.shape) for t in news]:
            raise DataLossError(
                f"SGLang has made {key!r} of a {type(self._module).__name__} with another shape "
                "or dtype than at its start"
            )
        for old, new in zip(olds, news, strict=True):
            if not old.is_set_to(new):
                is_shared = new.untyped_storage() is old.untyped_storage()
                old.detach().copy_(new.clone() if is_shared else new)


def _find(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The tensors in a tuple, a kernel's wrapper or the like. Modules have their own addresses."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth > 0 and not isinstance(value, torch.nn.Module | type):
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in value if isinstance(value, list | tuple) else fields.values():
            yield from _find(item, depth - 1)
