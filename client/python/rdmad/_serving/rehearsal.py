"""Runs an engine's loader on stand-ins, to learn what it reads and writes. It writes nothing."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rdmad._serving.boxes import Box, bound
from rdmad._serving.engine import Engine
from rdmad._serving.lesson import Lesson, Place, Slot, Specs, Write
from rdmad._serving.stand_in import (
    NeedsValuesError,
    StandIn,
    is_view_of_source,
    map_tensors,
    tensors_in,
    view_of_source,
)

_aten = torch.ops.aten
_FILLS = {_aten.fill_, _aten.zero_}
_OVERWRITES = {_aten.copy_, *_FILLS}
_EXACT_COPIES = {_aten.clone, _aten._to_copy}
_SHAPE_ONLY = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full),
}
_ASKS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Loaders inspect the values of small tensors, such as scales. A tensor of up to this many elements
# is rehearsed as all ones.
_FEW = 512
_NONE: frozenset[str] = frozenset()


def rehearse(
    engine: Engine,
    specs: Specs,
    batches: Sequence[Iterable[str]],
    values: Mapping[str, Any] | None = None,
) -> Lesson:
    """Calls the loader once for each batch of names, and raises whatever it raises (WHOLE).

    Args:
        values: The whole tensors, for a loader that raises NeedsValuesError without them.
    """
    live = engine.slots()
    ties: dict[int, list[str]] = {}
    for name, tensor in live.items():
        ties.setdefault(id(tensor), []).append(name)
    twins = {name: names for names in ties.values() for name in names}
    device, borrowed = engine.device, set(engine.borrowed())
    with torch.no_grad(), engine.rehearsing(), _keeping_tensors(engine.model):
        rehearsal = _Rehearsal(engine, specs, device, values)
        for name, tensor in engine.slots().items():
            is_required = name not in borrowed and engine.is_required(name)
            names = twins.get(name, [name])
            rehearsal.add_slot(names, tensor, live.get(name), is_required=is_required)
        try:
            with rehearsal:
                for batch in batches:
                    engine.load(rehearsal.offer(batch))
        finally:
            rehearsal.is_over = True
            if rehearsal.need is not None:  # The loader may have caught it, or raised its own.
                raise rehearsal.need
    return rehearsal.lesson


@contextlib.contextmanager
def _keeping_tensors(model: Any) -> Iterator[None]:
    """Restores attributes that the loader sets to tensors. Other changes stay, as after a load."""
    tables = [vars(module) for module in model.modules()]
    tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            for key, value in list(table.items()):
                held = value.values() if isinstance(value, dict) else [value]
                if value is not old.get(key) and tensors_in(held, {}):
                    del table[key]
                    table.update({key: old[key]} if key in old else {})


def _memory_of(tensor: Any) -> Any:
    """Returns an object that is the same for all views of one storage, even on the meta device."""
    return (tensor.inner if isinstance(tensor, StandIn) else tensor).untyped_storage()


def _written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    if not func._schema.is_mutable:
        return []
    given = dict(zip((formal.name for formal in func._schema.arguments), args, strict=False))
    written = (a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write)
    return tensors_in([(given | kwargs).get(name) for name in written], {})


class _Rehearsal(TorchDispatchMode):
    """Follows each of the version's tensors, through whatever is computed from it, to the slots.

    Whatever is computed from a stand-in or a slot is a stand-in. So none of it can reach real
    memory, even from a thread on which this mode is not set.
    """

    def __init__(
        self, engine: Engine, specs: Specs, device: Any, values: Mapping[str, Any] | None
    ) -> None:
        super().__init__()
        self.lesson = Lesson({})
        self.need: NeedsValuesError | None = None
        self.is_over = False
        self._engine, self._specs, self._device, self._values = engine, specs, device, values
        self._slots_in: dict[Any, list[tuple[Slot, Any]]] = {}
        self._live: dict[str, Any] = {}  # The real slots, where they have the loader's layout.
        # By storage: the names on which its contents depend, and whether it has been changed.
        self._sources: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()
        self._changed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._asked = _NONE  # The names whose value the loader has just read as a number.

    def add_slot(self, names: list[str], tensor: Any, live: Any, *, is_required: bool) -> None:
        needed_bytes = getattr(tensor, "weight_loader_numel", tensor.numel()) * tensor.itemsize
        made = Slot(names, Place.of(tensor, tensor), needed_bytes, is_required)
        slot = self.lesson.slots.setdefault(names[0], made)
        slot.is_required &= is_required
        self._slots_in.setdefault(_memory_of(tensor), []).append((slot, tensor))
        if live is not None and not live.is_meta and Place.of(live, live) == slot.whole:
            self._live[names[0]] = live

    def offer(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        read_before = len(self.lesson.reads)
        for name in names:
            whole = StandIn.whole(name, *self._specs[name], self._run, self._device)
            self._sources[_memory_of(whole)] = frozenset([name])
            yield name, whole
        self.lesson.hoards |= len(self.lesson.reads) == read_before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # Decompose first, as StandIn does.
            result = func.decompose(*args, **kwargs)
        return self._run(func, args, kwargs) if result is NotImplemented else result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.is_over:  # A copy from a stand-in would silently write nothing.
            raise RuntimeError("the loader has kept a tensor from a rehearsal")
        if args and is_view_of_source(func, args[0]):
            return view_of_source(func, args, kwargs)
        packet, given = func.overloadpacket, tensors_in(args, kwargs)
        is_harmless = func.is_view or packet in _SHAPE_ONLY
        if not any(isinstance(tensor, StandIn) for tensor in given) and (
            is_harmless or not any(map(self._is_followed, given))
        ):
            return func(*args, **kwargs)

        written = _written_by(func, args, kwargs)
        read = given[1:] if packet in _OVERWRITES else given
        sources = _NONE.union(*map(self._read, read))
        if not written:
            return self._derive(func, args, kwargs, sources)
        if packet is _aten.copy_:
            torch.empty(args[1].shape, device="meta").expand(args[0].shape)  # Checks the shapes.
        for target in written:
            self._write(func, args, target, sources)
        return written[0] if len(written) == 1 else tuple(written)

    def _is_followed(self, tensor: Any) -> bool:
        memory = _memory_of(tensor)
        return memory in self._slots_in or memory in self._sources

    def _read(self, tensor: Any) -> frozenset[str]:
        """Returns the names on which a tensor depends."""
        memory = _memory_of(tensor)
        sources = self._sources.get(memory, _NONE)
        if memory in self._slots_in:
            found = [w.sources for s, _ in self._slots_in[memory] for w in s.writes.values()]
            sources = _NONE.union(*found)
            self.lesson.entangled |= sources
        elif isinstance(tensor, StandIn) and tensor.inner is tensor.place and tensor.numel() > 0:
            assert tensor.source is not None
            self._note_read(tensor.source, bound(tensor.place, self._specs[tensor.source][1]))
        return sources

    def _note_read(self, name: str, box: Box) -> None:
        known = self.lesson.reads.setdefault(name, [])
        if not any(other.contains(box) for other in known):
            known[:] = [other for other in known if not box.contains(other)] + [box]

    def _write(self, func: Any, args: Any, target: Any, sources: frozenset[str]) -> None:
        memory, packet = _memory_of(target), func.overloadpacket
        if memory not in self._slots_in:
            if isinstance(target, StandIn) and target.inner is target.place:
                assert target.source is not None  # A tensor that is changed must be fetched whole.
                self._note_read(target.source, Box.whole(self._specs[target.source][1]))
            self._sources[memory] = self._sources.get(memory, _NONE) | sources
            self._changed.add(memory)
            self.lesson.entangled |= self._sources[memory]
            return
        if target.numel() == 0:
            return
        slot, tensor = self._find_slot(target)
        if why := self._engine.would_lose(tensor):
            self.lesson.lost[slot.names[0]] = why
            return
        sources, self._asked = sources or self._asked, _NONE
        write = Write(Place.of(target, tensor), sources)
        if packet is _aten.copy_ and self._is_exact(args[1]):
            write = write._replace(copied=args[1].place)
        elif packet in _FILLS and not sources and len(tensors_in(args, {})) == 1:
            write = write._replace(constant=args[1] if packet is _aten.fill_ else 0)
        slot.add(write)

    def _find_slot(self, view: Any) -> tuple[Slot, Any]:
        """Returns the smallest slot that holds the view. Several slots may share a storage."""
        candidates = self._slots_in[_memory_of(view)]

        def misfit(candidate: tuple[Slot, Any]) -> tuple[bool, int]:
            slot, tensor = candidate
            start, end = Place.of(view, tensor).span
            return not 0 <= start < end <= slot.whole.span[1], slot.whole.size_bytes

        return candidates[0] if len(candidates) == 1 else min(candidates, key=misfit)

    def _is_exact(self, tensor: Any) -> bool:
        is_sourced = isinstance(tensor, StandIn) and tensor.source is not None
        return is_sourced and _memory_of(tensor) not in self._changed

    def _derive(self, func: Any, args: Any, kwargs: Any, sources: frozenset[str]) -> Any:
        first, device = args[0], kwargs.get("device")
        if device is None or device.type == "meta":
            device = first.device if isinstance(first, StandIn) else self._device
        if func.is_view and first.inner is not first.place:
            result = func(first.inner, *args[1:], **kwargs)
        else:
            result = self._compute(func, args, kwargs)
        if not tensors_in([result], {}):
            self._asked |= sources
            self.lesson.entangled |= sources
            return result
        places = iter(self._follow(func, args, kwargs, result))

        def wrap(inner: Any) -> Any:
            memory, place = _memory_of(inner), next(places, None)
            self._sources[memory] = self._sources.get(memory, _NONE) | sources
            return StandIn(inner, self._run, device, None if place is None else first.source, place)

        return map_tensors(wrap, result)

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> list[Any]:
        """Returns where each result lies in its source, if the results are still exact copies."""
        first = args[0]
        if not self._is_exact(first) or tensors_in([result], {})[0].dtype != first.dtype:
            return []
        if func.overloadpacket in _EXACT_COPIES:
            return [first.place]
        if func.is_view and func.overloadpacket is not _aten.as_strided:
            # A view of a dense copy may be impossible on the strided source.
            with contextlib.suppress(RuntimeError, ValueError):
                return tensors_in([func(first.place, *args[1:], **kwargs)], {})
        return []

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        def run(convert: Callable[[Any], Any], device: str) -> Any:
            options = kwargs | ({"device": torch.device(device)} if "device" in kwargs else {})
            return func(*map_tensors(convert, args), **map_tensors(convert, options))

        with contextlib.suppress(NeedsValuesError, NotImplementedError):
            return run(self._make_values, "cpu")
        if _ASKS_FOR_VALUES.isdisjoint(func.tags):
            with contextlib.suppress(NotImplementedError):  # The operator has no meta kernel.
                return run(_to_meta, "meta")
        self.need = NeedsValuesError(f"the loader applies {func} to a large tensor")
        raise self.need

    def _make_values(self, tensor: Any) -> Any:
        """Returns CPU values. Data from the version is all ones, unless its values were given."""
        inner = tensor.inner if isinstance(tensor, StandIn) else tensor
        is_source = isinstance(tensor, StandIn) and inner is tensor.place
        if is_source and self._values is not None:
            return Place.of(inner, inner.new_empty(0)).within(self._values[tensor.source])
        is_made_up = is_source
        if _memory_of(inner) in self._slots_in:
            slot, whole = self._find_slot(inner)
            # Use the real values of slots that the engine filled, such as a map of experts.
            is_made_up = bool(slot.writes) or slot.is_required
            live = self._live.get(slot.names[0])
            if not is_made_up and live is not None and live.dtype == inner.dtype:
                inner = Place.of(inner, whole).within(live)
            is_made_up |= inner.is_meta and inner.is_floating_point()
        is_costly = is_made_up or inner.is_floating_point()
        if is_costly and self._values is None and inner.numel() > _FEW:
            raise NeedsValuesError
        if is_made_up:
            return torch.ones(inner.shape, dtype=inner.dtype, device="cpu")
        if inner.is_meta:  # It was made from a large tensor.
            raise NeedsValuesError
        return inner.cpu()


def _to_meta(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
