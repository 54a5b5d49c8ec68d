"""Checks that a version would leave a model as a cold start from it would (CURRENT, WHOLE)."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from rdmad._core import has_adapter_mark
from rdmad._errors import InvalidArgumentError
from rdmad._serving.engine import Engine
from rdmad._serving.lesson import Lesson, Slot, Specs

_NAMES_LISTED = 5
_SCALES = ("_scale", "_scale_inv")


@dataclass(frozen=True)
class Rehearsed:
    """A version or a checkpoint, and what the loader does with it."""

    specs: Specs
    lesson: Lesson

    def narrowest(self, slot: Slot) -> str | None:
        """Returns the slot's floating-point source with the narrowest dtype, if any."""
        floats = (name for name in slot.sources if self.specs[name][0].is_floating_point)
        return min(floats, key=lambda name: (self.specs[name][0].itemsize, name), default=None)


class Findings:
    """The problems that one rank finds with a version's layout.

    Args:
        baseline: A checkpoint that is known to be complete. It shows which buffers and scales are
            normally loaded, and in which dtypes. Without one, the `Engine`'s methods decide.

    Attributes:
        unfilled: The slots that the version would not fill.
        unread: The version's tensors that this rank's loader ignores.
        twins: Pairs of the version's matrices that the model ties, so they must be equal.
    """

    def __init__(self, engine: Engine, version: Rehearsed, baseline: Rehearsed | None) -> None:
        self._engine, self._version, self._baseline = engine, version, baseline
        lesson = version.lesson
        borrowed = set(engine.borrowed())
        own = {name: slot for name, slot in lesson.slots.items() if name not in borrowed}
        self.unfilled = [name for name, slot in own.items() if self._is_short(name, slot)]
        unread = [name for name in version.specs if name not in lesson.reads]
        self.twins = self._find_twins(own.values(), unread)
        self.unread = [name for name in unread if not any(name in pair for pair in self.twins)]
        self._unkept = engine.cannot_keep(self.unfilled, lesson.touched()) or self._find_split()
        self._fault = self._find_fault(own.values())

    def enforce(self, what: str, *, strict: bool) -> None:
        """Raises if the version cannot be loaded. `what` names the version in the error."""
        if self._fault:
            raise InvalidArgumentError(f"{what} {self._fault}")
        if unfilled := self.unfilled if strict else self._unkept:
            why = "" if strict else ", and the engine cannot keep their values"
            # Misnamed tensors are the usual cause, so list them to show the fix.
            if strays := self._strays(self.unread):
                why += f", while the loader passes over {listed(strays)}"
            raise InvalidArgumentError(
                f"{what} would leave {listed(unfilled)} unfilled{why}; push every tensor, under "
                "the checkpoint's names and in its layout"
            )

    def enforce_unread(self, what: str, unread: Collection[str], *, strict: bool) -> list[str]:
        """Checks the names that no rank reads. Raises, or returns those that deserve a warning."""
        adapters = [name for name in unread if has_adapter_mark(name)]
        if adapters and strict:
            raise InvalidArgumentError(
                f"{what} has the adapter {adapters[0]!r}, which the loader passes over; merge the "
                "adapters before the push, or load them as a LoRA adapter"
            )
        news = self._news(set(unread).difference(adapters))
        if not strict and self.unfilled and (strays := self._strays(news)):
            raise InvalidArgumentError(
                f"{what} has {listed(strays)}, which the loader passes over, while it leaves "
                f"{listed(self.unfilled)} as they are; push under the checkpoint's names and in "
                "its layout"
            )
        return news

    def _is_short(self, name: str, slot: Slot) -> bool:
        cold = self._baseline.lesson.slots.get(name) if self._baseline else None
        if cold is None:
            return slot.is_required and not slot.is_filled()
        return slot.loaded_bytes < cold.loaded_bytes and not slot.is_filled()

    def _find_twins(self, slots: Collection[Slot], unread: list[str]) -> list[tuple[str, str]]:
        """Finds tied pairs. A loader skips a tie's second name, or copies one over the other."""
        specs = self._version.specs
        pairs: list[tuple[str, str]] = []
        for slot in slots:
            endings = tuple({".".join(name.split(".")[-2:]) for name in slot.names})
            if len(endings) > 1:  # Otherwise it is one layer with two parents, not a tie.
                pairs += slot.rivals
                skipped = [name for name in unread if name.endswith(endings)]
                pairs += [(name, source) for name in skipped for source in slot.sources]
        return sorted({(a, b) for a, b in pairs if specs[a] == specs[b] and len(specs[a][1]) > 1})

    def _find_split(self) -> list[str]:
        """Returns unfilled slots of quantised layers that are partly written.

        A quantised weight and its scales are valid only together.
        """
        slots = self._version.lesson.slots
        touched = {layer_of(name) for name, slot in slots.items() if slot.sources}
        scaled = {layer_of(name) for name in slots if name.endswith(_SCALES)}
        split = touched & scaled
        return [name for name in self.unfilled if layer_of(name) in split]

    def _find_fault(self, slots: Iterable[Slot]) -> str | None:
        """Returns the text of a fault that no option excuses, if there is one."""
        lesson = self._version.lesson
        for name, why in lesson.lost.items():
            if not lesson.slots[name].is_filled():
                return f"would not reach {name!r}: {why}"
        for slot in slots:
            if fault := self._find_wrong_dtype(slot):
                return fault
        layers = {layer_of(name) for name in lesson.reads}
        for name in self._news(self.unread):
            if layer_of(name) in layers and name.endswith((".bias", *_SCALES)):
                return (
                    f"has {name!r}, which the loader passes over though it loads the rest of that "
                    "layer; start the server with the trainer's configuration and quantisation"
                )
        return None

    def _find_wrong_dtype(self, slot: Slot) -> str | None:
        source = self._version.narrowest(slot)
        if source is None:
            return None
        given, held = self._version.specs[source][0], slot.whole.dtype
        cold = self._baseline.lesson.slots.get(slot.names[0]) if self._baseline else None
        cold_source = self._baseline.narrowest(cold) if self._baseline and cold else None
        usual = self._engine.published_dtype(slot.names[0])
        if self._baseline and cold_source:
            usual = self._baseline.specs[cold_source][0]
        if given in (held, usual):
            return None
        has = f"has {source!r} as {_spell(given)}, and the engine holds it as {_spell(held)}"
        if held.itemsize == 1 or not held.is_floating_point:
            return f"{has}; quantise it in the push, as with fp8=, or serve it unquantised"
        if given.itemsize == 1:
            if any(name.endswith(_SCALES) for name in slot.sources):
                return None  # The loader dequantises it.
            return f"{has}, with no scales; push it unquantised, or serve an FP8 checkpoint"
        # Scales are exempt: they are exact in whichever dtype the weight was quantised with.
        least = min(held.itemsize, (usual or held).itemsize)
        if given.itemsize < least and not source.endswith(_SCALES):
            pattern = "*" + ".".join(source.split(".")[-2:])
            fix = f'push it unrounded, as with dtype={{"{pattern}": "{_spell(held)}", "*": ...}}'
            if usual is None:
                return (
                    f"{has}, so it may have been rounded; {fix}, or give the server's folder the "
                    "checkpoint's weights, which show what is usual"
                )
            return f"{has}, so it has been rounded; {fix}"
        return None

    def _news(self, names: Iterable[str]) -> list[str]:
        """Returns the unread names that are not in the baseline, and so are unexpected."""
        usual = self._baseline.specs if self._baseline else {}
        return sorted(name for name in names if name not in usual)

    def _strays(self, unread: Iterable[str]) -> list[str]:
        """Like `_news`, without other ranks' layers and experts, which differ only in numbers."""
        kinds = set(map(_kind_of, self._version.lesson.reads))
        return [name for name in self._news(unread) if _kind_of(name) not in kinds]


def layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return f"{names[:_NAMES_LISTED]}" + (f" and {more} more" if more > 0 else "")


def _kind_of(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


def _spell(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
