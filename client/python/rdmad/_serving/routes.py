"""The two ways by which staged bytes reach a model."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from rdmad import _core, _cuda
from rdmad._errors import DataLossError
from rdmad._intake import take_in
from rdmad._serving.boxes import Box, Dims, bound, cut
from rdmad._serving.lesson import Specs
from rdmad._serving.plan import Copy, Plan
from rdmad._serving.stand_in import StandIn, is_view_of_source, map_tensors, view_of_source
from rdmad._shard import Shard
from rdmad._staged import Staged
from rdmad._wants import Want, Wants

# A tensor of up to this size is cloned out of the window. A loader may keep one, as vLLM keeps a
# scale, and would then hold on to a third of the window.
_KEPT_BYTES = 2**16


def shards_of(
    specs: Specs, copies: Iterable[Copy], slots: Mapping[str, Any]
) -> dict[str, list[Shard]]:
    """Returns the model's own memory, as boxes of the version's tensors."""
    shards: dict[str, list[Shard]] = {}
    for name, box, slot, place in copies:
        shard = Shard(place.within(slots[slot]), specs[name][1], box.offset)
        shards.setdefault(name, []).append(shard)
    return shards


def _wants_of(specs: Specs, boxes: Iterable[tuple[str, Box]], device: Any) -> Wants:
    wants: dict[str, list[Want]] = {}
    for name, box in boxes:
        dtype, shape = specs[name]
        wants.setdefault(name, []).append(Want(dtype, box.extent, shape, box.offset))
    return Wants(wants, device)


class DirectRoute:
    """Installs straight into the live slots, bypassing the loader. On a GPU that is one launch."""

    def __init__(self, specs: Specs, plan: Plan, device: Any) -> None:
        self.wants = _wants_of(specs, ((copy.name, copy.box) for copy in plan.direct), device)
        self._specs, self._plan = specs, plan
        self._slots = sorted({copy.slot for copy in plan.direct} | {f[0] for f in plan.fills})
        self._memory: list[Any] = []
        self._streams: dict[int, int] = {}
        self._shards: _core.PreparedShards | None = None

    def prepare(self, destinations: Mapping[str, Any]) -> _core.PreparedShards:
        """Returns the shards to write. Rebuilding them is slow, so it is done only after a move."""
        found = map(destinations.get, self._slots)
        memory = [
            None if t is None else (t.data_ptr(), t.dtype, t.shape, t.stride()) for t in found
        ]
        if self._shards is None or memory != self._memory or not _cuda.are_current(self._streams):
            for name in self._slots:
                if not self._plan.fits(name, destinations):
                    raise DataLossError(f"the engine has changed the layout of {name!r}")
            intake = take_in(shards_of(self._specs, self._plan.direct, destinations), writing=True)
            self._shards = _core.PreparedShards(intake.shards)
            self._memory, self._streams = memory, dict(intake.streams)
        return self._shards

    def write(self, staged: Staged, destinations: Mapping[str, Any]) -> None:
        shards = self.prepare(destinations)
        for name, place, constant in self._plan.fills:
            place.within(destinations[name]).fill_(constant)
        staged._write(shards)


class LoaderRoute:
    """Feeds the engine's loader. On a GPU, the tensors pass through a window while it works."""

    def __init__(self, specs: Specs, plan: Plan, device: Any) -> None:
        names = itertools.chain.from_iterable(plan.batches)
        boxes = ((name, box) for name in names for box in plan.reads.get(name, []))
        self.wants = _wants_of(specs, boxes, device)
        self._specs, self._plan, self._device = specs, plan, torch.device(device)

    def feeds(self, pairs: Iterator[tuple[str, Any]]) -> Iterator[Iterator[tuple[str, Any]]]:
        """Yields the weights for each call of the loader. `pairs` is from `Staged.read`.

        `pairs` is never read to its end, which would count this rank as serving too soon (CURRENT).
        """
        for batch in self._plan.batches:
            feed = (self._make(name, pairs) for name in batch)
            yield feed
            for _ in feed:  # A loader may stop early.
                pass

    def _make(self, name: str, pairs: Iterator[tuple[str, Any]]) -> tuple[str, Any]:
        dtype, shape = self._specs[name]
        slices = [(box, _release(next(pairs)[1])) for box in self._plan.reads.get(name, [])]
        if len(slices) == 1 and slices[0][0].extent == shape:
            return name, slices[0][1]
        if 0 in shape:
            return name, torch.empty(shape, dtype=dtype, device=self._device)
        return name, StandIn.whole(name, dtype, shape, _Slices(name, shape, slices), self._device)


class _Slices:
    """This rank's slices of a tensor. As a stand-in's handler, it substitutes the real values."""

    def __init__(self, name: str, shape: Dims, slices: list[tuple[Box, Any]]) -> None:
        self._name, self._shape, self._slices = name, shape, slices

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        if is_view_of_source(func, args[0]):
            return view_of_source(func, args, kwargs)
        return func(*map_tensors(_resolve, args), **map_tensors(_resolve, kwargs))

    def read(self, stand_in: Any) -> Any:
        view = stand_in.place
        if view.numel() == 0:
            return torch.empty(view.shape, dtype=view.dtype, device=stand_in.device)
        wanted = bound(view, self._shape)
        for box, values in self._slices:
            if box.contains(wanted):
                return cut(view, self._shape, box, values)
        raise DataLossError(
            f"the engine's loader reads other parts of tensor {self._name!r} than it did when they "
            "were learned"
        )


def _resolve(tensor: Any) -> Any:
    if isinstance(tensor, StandIn) and isinstance(tensor.handler, _Slices):
        return tensor.handler.read(tensor)
    return tensor


def _release(tensor: Any) -> Any:
    return tensor.clone() if tensor.is_cuda and tensor.nbytes <= _KEPT_BYTES else tensor
