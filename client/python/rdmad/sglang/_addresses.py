"""Keeps a layer's tensors at the addresses that CUDA graphs recorded, across a reload."""

from collections.abc import Iterator
from typing import Any

import torch

from rdmad._errors import DataLossError
from rdmad.sglang._layers import list_helpers

_TORCHS = ("_parameters", "_buffers")  # torch's own tables, whose entries are handled one by one.
_DEPTH = 4  # How deep to look: a kernel's wrapper may hold an object that holds the tensor.


class Addresses:
    """Records the tensors of a module, and of the helpers that convert it, as they are now."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._before = [dict(table) for table in self._list_tables()]
        # Keep the memory too, because a reload may replace a parameter's `.data`.
        values = (value for table in self._before for value in table.values())
        self._memory = {id(v): v.detach() for v in values if isinstance(v, torch.Tensor)}

    def restore(self) -> None:
        """Copies each replacement tensor into the old tensor, and puts the old one back."""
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
    """Yields the tensors in a tuple, a kernel's wrapper or the like. Skips modules."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth > 0 and not isinstance(value, torch.nn.Module | type):
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in value if isinstance(value, list | tuple) else fields.values():
            yield from _find(item, depth - 1)
