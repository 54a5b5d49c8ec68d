"""Decides which of a version's tensors go straight into the model, and which through its loader."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rdmad._serving.boxes import Box, bound, strides_for_box
from rdmad._serving.checks import layer_of
from rdmad._serving.lesson import Lesson, Place, Slot, Specs, Write

# Limits each call of a loader that keeps all its tensors until it returns. It is a third of the
# window, which is one of the window's buffers.
_BATCH_BYTES = 128 * 2**20


class Copy(NamedTuple):
    """A box of one of the version's tensors, which ends up unchanged in a slot."""

    name: str
    box: Box
    slot: str
    place: Place  # Its shape is the box's extent.


@dataclass
class Plan:
    """How each tensor reaches the model.

    Attributes:
        layouts: The slots' layouts, which the places in this plan assume.
        direct: The copies that are installed in one pass, with no loader.
        fills: The padding that the loader would write beside those copies, with its value.
        batches: The names for each call of the loader.
        reads: The boxes that the loader needs of the tensors in `batches`.
        provable: Every plain copy, direct or by the loader. These can be verified.
    """

    layouts: dict[str, Place] = field(default_factory=dict)
    direct: list[Copy] = field(default_factory=list)
    fills: list[tuple[str, Place, Any]] = field(default_factory=list)
    batches: list[list[str]] = field(default_factory=list)
    reads: dict[str, list[Box]] = field(default_factory=dict)
    provable: list[Copy] = field(default_factory=list)

    def fits(self, name: str, tensors: Mapping[str, Any]) -> bool:
        """Whether `tensors` has the slot `name`, with memory, in the layout the loader saw."""
        tensor = tensors.get(name)
        is_real = tensor is not None and not tensor.is_meta
        return is_real and Place.of(tensor, tensor) == self.layouts[name]


def plan_whole_tensors(specs: Specs) -> Plan:
    return Plan(batches=[list(specs)], reads={n: [Box.whole(s)] for n, (_, s) in specs.items()})


def make_plan(
    specs: Specs,
    lesson: Lesson,
    destinations: Mapping[str, Any],
    withheld: Collection[str],
    rehearse: Callable[[list[list[str]]], Lesson | None],
) -> Plan | None:
    """Returns a plan, or None if the loader cannot do without the `withheld` names.

    Args:
        rehearse: Tries the loader on batches of names. Returns None if the loader refuses them.
    """
    slots = {n: slot for n, slot in lesson.slots.items() if slot.sources.isdisjoint(withheld)}
    plan = Plan(layouts={name: slot.whole for name, slot in slots.items()})
    copies = {name: list(_find_copies(specs, slot)) for name, slot in slots.items()}
    plan.provable = [copy for some in copies.values() for copy in some]
    offered = [name for name in specs if name not in withheld]

    written = {name: slot for name, slot in slots.items() if slot.writes}
    awkward = {
        name
        for name, slot in written.items()
        if not (plan.fits(name, destinations) and _is_plain(slot, copies[name]))
    }
    for_loader, by_loader = _spread(lesson.entangled, awkward, written, offered)
    for names, loaded in ((for_loader, by_loader), (offered, set(written))):
        direct = {name: slot for name, slot in written.items() if name not in loaded}
        batched = names if direct else offered  # With no direct slot, the loader gets all.
        for batches in _ways_to_batch(batched, specs, lesson):
            trial = lesson if batches == [list(specs)] else rehearse(batches)
            if trial is not None and _writes_just(trial, {n: written[n] for n in loaded}):
                plan.direct = [copy for name in direct for copy in copies[name]]
                plan.fills = [fill for slot in direct.values() for fill in _find_fills(slot)]
                plan.batches, plan.reads = batches, trial.reads
                return plan
    return None


def _find_copies(specs: Specs, slot: Slot) -> Iterator[Copy]:
    overwritten = {earlier.place for earlier, _ in slot.overlaps}
    for place, write in slot.writes.items():
        if write.copied is None or place in overwritten:
            continue
        (name,) = write.sources
        dtype, shape = specs[name]
        if not dtype == place.dtype == slot.whole.dtype:
            continue
        if (strides := strides_for_box(write.copied, shape, place.to_meta())) is not None:
            box = bound(write.copied, shape)
            yield Copy(name, box, slot.names[0], Place(dtype, box.extent, strides, place.offset))


def _is_fill(write: Write, slot: Slot) -> bool:
    return write.constant is not None and write.place.dtype == slot.whole.dtype


def _find_fills(slot: Slot) -> list[tuple[str, Place, Any]]:
    return [(slot.names[0], p, w.constant) for p, w in slot.writes.items() if _is_fill(w, slot)]


def _is_plain(slot: Slot, copies: list[Copy]) -> bool:
    """Whether the slot's fills, then its copies in any order, do all that the loader does."""
    return len(copies) + len(_find_fills(slot)) == len(slot.writes)


def _spread(
    entangled: Iterable[str], awkward: set[str], slots: Mapping[str, Slot], offered: list[str]
) -> tuple[list[str], set[str]]:
    """Returns the tensor names and the slots that are left to the loader.

    The loader gets all of a slot or none, since its writes may depend on each other. It also gets
    all of a layer or none, since a weight can be staged only together with its scales.
    """
    slots_of = collections.defaultdict(list)
    for name, slot in slots.items():
        for source in slot.sources:
            slots_of[layer_of(source)].append(name)
    layers: set[str] = set()
    loaded = set(awkward)
    waiting = [*entangled, *(source for name in awkward for source in slots[name].sources)]
    while waiting:
        if (layer := layer_of(waiting.pop())) not in layers:
            layers.add(layer)
            for name in set(slots_of[layer]) - loaded:
                loaded.add(name)
                waiting += slots[name].sources
    return [name for name in offered if layer_of(name) in layers], loaded


def _ways_to_batch(names: list[str], specs: Specs, lesson: Lesson) -> Iterator[list[list[str]]]:
    """Yields ways to divide `names` among calls of the loader, best first."""
    if lesson.hoards and names:
        layers = collections.defaultdict(list)
        for name in names:
            layers[layer_of(name)].append(name)
        batches: list[list[str]] = []
        room_bytes = -1
        for layer in layers.values():
            size_bytes = sum(
                math.prod(box.extent) * specs[name][0].itemsize
                for name in layer
                for box in lesson.reads.get(name, [])
            )
            if size_bytes > room_bytes:
                batches.append([])
                room_bytes = _BATCH_BYTES
            batches[-1] += layer
            room_bytes -= size_bytes
        if len(batches) > 1:
            yield batches
    yield [names] if names else []


def _writes_just(trial: Lesson, expected: Mapping[str, Slot]) -> bool:
    def summary(slots: Mapping[str, Slot]) -> set[tuple[str, Place, frozenset[str]]]:
        return {(n, w.place, w.sources) for n, slot in slots.items() for w in slot.writes.values()}

    return summary(trial.slots) == summary(expected)
