"""Runs an engine's loader on stand-ins, to learn what it reads and what it fills."""

import collections
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rdmad._serving.stand_in import StandIn, memory_of
from rdmad._serving.windows import Box, Dims, bound

# A torch dtype and a shape, by name.
Specs = dict[str, tuple[Any, Dims]]


@dataclass(frozen=True)
class Lesson:
    boxes: dict[str, list[Box]]  # No box of a name contains another.
    touched: set[str]  # The parameters that were written at all,
    unfilled: set[str]  # and those that were not written in full.


class _NoWrites(TorchDispatchMode):
    """Notes the views of a model's tensors that would be written, and writes none (WHOLE)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.written: dict[int, list[Any]] = {
            memory_of(tensor): [] for tensor in (*model.parameters(), *model.buffers())
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            for tensor in tree_leaves(target):
                if not isinstance(tensor, StandIn) and memory_of(tensor) in self.written:
                    args, _ = tree_map_only(StandIn, StandIn.resolve, (args, kwargs))
                    if func is torch.ops.aten.copy_.default:
                        args[1].expand(tensor.shape)  # Raises if the real copy would.
                    self.written[memory_of(tensor)].append(tensor)
                    return target
        return func(*args, **kwargs)


def _is_filled(name: str, parameter: Any, views: list[Any]) -> bool:
    count = sum(view.numel() for view in views)
    if count >= getattr(parameter, "weight_loader_numel", parameter.numel()):
        return True
    # Stacked experts may be padded for a kernel. Each then gets the same, and most of its room.
    if not name.rpartition(".")[2].startswith(("w13_", "w2_")) or 2 * count <= parameter.numel():
        return False
    by_expert: collections.Counter[int] = collections.Counter()
    for view in views:
        first = (view.storage_offset() - parameter.storage_offset()) // parameter.stride(0)
        experts = len(view) if view.ndim == parameter.ndim else 1
        by_expert.update(dict.fromkeys(range(first, first + experts), view.numel() // experts))
    return len(by_expert) == len(parameter) and len(set(by_expert.values())) == 1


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
    lesson = Lesson(dict(boxes), set(), set())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        views = guard.written.get(memory_of(parameter), [parameter])
        if views:
            lesson.touched.add(name)
        if not _is_filled(name, parameter, views):
            lesson.unfilled.add(name)
    return lesson
