"""The record of a rehearsal: what an engine's loader reads and writes."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rdmad._serving.boxes import Box, Dims, bound

# A torch dtype and a shape, by name.
Specs = dict[str, tuple[Any, Dims]]


class Place(NamedTuple):
    """A strided view of a slot. `offset` is from the slot's start, in elements of `dtype`."""

    dtype: Any
    shape: Dims
    strides: Dims
    offset: int

    @staticmethod
    def of(view: Any, slot: Any) -> "Place":
        offset = view.storage_offset() - slot.storage_offset() * slot.itemsize // view.itemsize
        return Place(view.dtype, tuple(view.shape), view.stride(), offset)

    def within(self, slot: Any) -> Any:
        """Returns this view of `slot`, which must have this dtype."""
        return slot.detach().as_strided(
            self.shape, self.strides, slot.storage_offset() + self.offset
        )

    def to_meta(self) -> Any:
        room = torch.empty(self.offset + self._reach(), dtype=self.dtype, device="meta")
        return self.within(room)

    @property
    def size_bytes(self) -> int:
        return int(torch.Size(self.shape).numel() * self.dtype.itemsize)

    @property
    def span(self) -> tuple[int, int]:
        """The offsets of the view's first byte, and of the byte after its last."""
        size = self.dtype.itemsize
        return self.offset * size, (self.offset + self._reach()) * size

    def _reach(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


class Write(NamedTuple):
    """One write to a slot.

    Attributes:
        sources: The version's tensors that the written values depend on.
        copied: For an exact copy from a single source: a meta view of the part that is copied.
        constant: For a fill with a number: that number.
    """

    place: Place
    sources: frozenset[str]
    copied: Any = None
    constant: Any = None


@dataclass
class Slot:
    """A parameter or a buffer, as the loader sees it.

    Attributes:
        names: Several, if the slot is tied.
        needed_bytes: Less than the slot's size, if the engine says that the rest is padding.
        writes: In order. Of several writes to the same place, only the last is kept.
        rivals: Pairs of tensors of which the second was copied over the first.
    """

    names: list[str]
    whole: Place
    needed_bytes: int
    is_required: bool
    writes: dict[Place, Write] = field(default_factory=dict)
    rivals: list[tuple[str, str]] = field(default_factory=list)

    def add(self, write: Write) -> None:
        earlier = self.writes.pop(write.place, None)
        self.writes[write.place] = write
        if earlier is not None and earlier.copied is not None and write.copied is not None:
            self.rivals += [(a, b) for a in earlier.sources for b in write.sources if a != b]

    @functools.cached_property
    def sources(self) -> frozenset[str]:
        return frozenset().union(*(write.sources for write in self.writes.values()))

    @functools.cached_property
    def overlaps(self) -> list[tuple[Write, Write]]:
        """Pairs of writes that may share memory, the earlier write first."""
        return list(_find_overlaps(self.whole, list(self.writes.values())))

    @functools.cached_property
    def loaded_bytes(self) -> int:
        return sum(place.size_bytes for place, write in self.writes.items() if write.sources)

    def is_filled(self) -> bool:
        """Whether the writes cover the slot. Constants count as padding, unless overwritten."""
        overlapped = {write.place for pair in self.overlaps for write in pair}
        padding = [p for p, w in self.writes.items() if not w.sources and p not in overlapped]
        filled_bytes = self.loaded_bytes + sum(place.size_bytes for place in padding)
        is_full = filled_bytes >= self.needed_bytes or self._has_padded_experts()
        return self.needed_bytes == 0 or (self.loaded_bytes > 0 and is_full)

    def _has_padded_experts(self) -> bool:
        """Whether this is a padded stack of experts, each filled equally and more than half."""
        is_stack = self.names[0].rpartition(".")[2].startswith(("w13_", "w2_"))
        if not is_stack or 2 * self.loaded_bytes <= self.whole.size_bytes:
            return False
        stride_bytes = self.whole.strides[0] * self.whole.dtype.itemsize
        by_expert: collections.Counter[int] = collections.Counter()
        for place in (place for place, write in self.writes.items() if write.sources):
            start, end = place.span
            experts = range(start // stride_bytes, (end - 1) // stride_bytes + 1)
            by_expert.update(dict.fromkeys(experts, place.size_bytes // len(experts)))
        return len(by_expert) == self.whole.shape[0] and len(set(by_expert.values())) == 1


@dataclass
class Lesson:
    """What one run of the loader did.

    Attributes:
        slots: The slots, by their first names.
        reads: For each tensor's name, the boxes that the loader reads. No box contains another.
        entangled: The tensors that the loader does more with than write to slots: it asks for their
            values, reads them back, or keeps them elsewhere.
        lost: For each slot that would not get what the loader writes to it, the reason.
        hoards: Whether the loader collects every tensor before it uses any.
    """

    slots: dict[str, Slot]
    reads: dict[str, list[Box]] = field(default_factory=dict)
    entangled: set[str] = field(default_factory=set)
    lost: dict[str, str] = field(default_factory=dict)
    hoards: bool = False

    def touched(self) -> set[str]:
        return {name for slot in self.slots.values() if slot.sources for name in slot.names}


def _find_overlaps(whole: Place, writes: list[Write]) -> Iterator[tuple[Write, Write]]:
    by_stride = sorted(zip(whole.strides, whole.shape, strict=True), reverse=True)
    dense_shape = tuple(size for _, size in by_stride)
    is_dense = whole.span[1] == whole.size_bytes

    @functools.cache
    def box_of(index: int) -> Box:
        place = writes[index].place
        is_comparable = is_dense and place.dtype.itemsize == whole.dtype.itemsize
        return bound(place.to_meta(), dense_shape) if is_comparable else Box.whole(dense_shape)

    spans = [write.place.span for write in writes]
    open_spans: list[int] = []
    for index in sorted(range(len(writes)), key=spans.__getitem__):
        open_spans = [other for other in open_spans if spans[other][1] > spans[index][0]]
        for other in open_spans:
            if box_of(index).meets(box_of(other)):
                yield writes[min(index, other)], writes[max(index, other)]
        open_spans.append(index)
