"""Runs an engine's loader on stand-ins, to learn what it reads and what it fills."""

import collections
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rdmad._serving.stand_in import StandIn
from rdmad._serving.windows import Box, Dims, bound

# A torch dtype and a shape, by name.
Specs = dict[str, tuple[Any, Dims]]


@dataclass(frozen=True)
class Lesson:
    boxes: dict[str, list[Box]]  # No box of a name contains another.
    unfilled: set[str]  # The parameters that were not written in full.


def _memory_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class _NoWrites(TorchDispatchMode):
    """Counts the elements that would be written to a model's tensors, and writes none (WHOLE)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.written = {_memory_of(t): 0 for t in (*model.parameters(), *model.buffers())}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            for tensor in tree_leaves(target):
                if not isinstance(tensor, StandIn) and _memory_of(tensor) in self.written:
                    tree_map_only(StandIn, StandIn.resolve, (args, kwargs))
                    self.written[_memory_of(tensor)] += tensor.numel()
                    return target
        return func(*args, **kwargs)


def rehearse(model: Any, specs: Specs) -> Lesson:
    """Raises whatever the loader does if it needs real values, or refuses the tensors."""
    boxes: dict[str, list[Box]] = collections.defaultdict(list)

    def read(name: str, view: Any) -> Any:
        if view.numel() > 0:
            box = bound(view, specs[name][1])
            if not any(known.contains(box) for known in boxes[name]):
                boxes[name] = [known for known in boxes[name] if not box.contains(known)] + [box]
        return view

    stand_ins = [
        (
            name,
            StandIn(torch.empty(shape, dtype=dtype, device="meta"), functools.partial(read, name)),
        )
        for name, (dtype, shape) in specs.items()
    ]
    with torch.no_grad(), _NoWrites(model) as guard:
        model.load_weights(iter(stand_ins))
    unfilled = {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if guard.written.get(_memory_of(parameter), parameter.numel()) < parameter.numel()
    }
    return Lesson(dict(boxes), unfilled)
