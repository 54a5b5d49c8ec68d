"""Learns, once for each layout of a version, whether and how a model can load it."""

import functools
import math
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from rdmad._errors import FallbackWarning, InvalidArgumentError
from rdmad._serving.checkpoint import specs_of_folder
from rdmad._serving.checks import Findings, Rehearsed, listed
from rdmad._serving.engine import Engine
from rdmad._serving.lesson import Lesson, Specs
from rdmad._serving.plan import Plan, make_plan, plan_whole_tensors
from rdmad._serving.rehearsal import rehearse
from rdmad._serving.routes import DirectRoute, LoaderRoute
from rdmad._serving.stand_in import NeedsValuesError
from rdmad._serving.twins import Twins


@dataclass(eq=False)
class Recipe:
    """How one model loads the versions that have one layout.

    Attributes:
        findings: None if the loader can be rehearsed only on the real values.
        is_proved: Whether an install by this recipe has been verified.
    """

    specs: Specs
    layout: Hashable
    plan: Plan
    findings: Findings | None
    direct: DirectRoute
    loader: LoaderRoute
    twins: Twins | None
    is_proved: bool = False

    @functools.cached_property
    def unread_bits(self) -> int:
        """A bit for each of the version's tensors, set if unread. Cheap to send at each step."""
        unread = set(self.findings.unread if self.findings else ())
        return int("0" + "".join("01"[name in unread] for name in reversed(self.specs)), 2)


class _RefusedError(Exception):
    """The loader refuses a layout. The text is meant to follow the version's name."""


class Learner:
    """Makes and caches the Recipe of one model.

    Attributes:
        known_whole: A layout that has been loaded in full. It is the baseline if there is no
            checkpoint.
    """

    def __init__(self, engine: Engine, known_whole: Specs | None = None) -> None:
        self.engine = engine
        self.known_whole = known_whole
        self._recipe: Recipe | None = None
        self._refusal: tuple[Specs, Hashable, str] | None = None

    def learn(self, what: str, specs: Specs) -> Recipe:
        """Returns the recipe for `specs`, or raises. `what` names the version in the error."""
        layout = self.engine.layout()
        if self._recipe is not None and (self._recipe.specs, self._recipe.layout) == (
            specs,
            layout,
        ):
            return self._recipe
        # Cache refusals too: a follower meets one at every step, and rehearsals stall generation.
        if self._refusal is None or self._refusal[:2] != (specs, layout):
            try:
                self._recipe = self._make_recipe(specs, layout)
            except _RefusedError as refusal:
                self._refusal = specs, layout, str(refusal)
            else:
                return self._recipe
        raise InvalidArgumentError(f"{what} {self._refusal[2]}")

    def examine(self, what: str, specs: Specs, values: Mapping[str, Any]) -> Findings:
        """Rehearses on the staged values, for a recipe that has no findings."""
        try:
            lesson = self._rehearse(specs, values)
        except _RefusedError as refusal:
            raise InvalidArgumentError(f"{what} {refusal}") from refusal
        except NeedsValuesError as error:
            raise InvalidArgumentError(
                f"{what} cannot be checked before it is loaded, since {error}; restart the server "
                "from a folder that `rdmactl pull` has written"
            ) from error
        return Findings(self.engine, Rehearsed(specs, lesson), None)

    def _make_recipe(self, specs: Specs, layout: Hashable) -> Recipe:
        (plan, findings), device = self._plan(specs), self.engine.device
        return Recipe(
            specs,
            layout,
            plan,
            findings,
            DirectRoute(specs, plan, device),
            LoaderRoute(specs, plan, device if findings else "cpu"),
            Twins(specs, findings.twins) if findings and findings.twins else None,
        )

    def _plan(self, specs: Specs) -> tuple[Plan, Findings | None]:
        try:
            lesson = self._rehearse(specs)
        except NeedsValuesError as error:
            warnings.warn(
                f"this rank's slices cannot be learned, since {error}; so it fetches whole "
                "tensors, and rehearses each update on them",
                FallbackWarning,
                stacklevel=1,
            )
            return plan_whole_tensors(specs), None
        borrowed = set(self.engine.borrowed())
        others = [slot for slot in lesson.slots.values() if borrowed.intersection(slot.names)]
        withheld = {source for slot in others for source in slot.sources}
        attempt = functools.partial(self._try, specs)
        plan = make_plan(specs, lesson, self.engine.destinations(), withheld, attempt)
        if plan is None:
            raise _RefusedError(
                f"has {listed(sorted(withheld))}, which would overwrite what the draft "
                "shares with its target; leave those out of the push"
            )
        version = Rehearsed(specs, lesson)
        return plan, Findings(self.engine, version, self._find_baseline(version))

    def _rehearse(self, specs: Specs, values: Mapping[str, Any] | None = None) -> Lesson:
        try:
            return rehearse(self.engine, specs, [specs], values)
        except NeedsValuesError:
            raise
        except Exception as error:
            raise _RefusedError(
                f"is one that the loader refuses ({type(error).__name__}: {error}); push the "
                "checkpoint's names, shapes and dtypes"
            ) from error

    def _try(self, specs: Specs, batches: list[list[str]]) -> Lesson | None:
        try:
            return rehearse(self.engine, specs, batches) if batches else Lesson({})
        except Exception:  # A loader may raise anything when it lacks tensors.
            return None

    def _find_baseline(self, version: Rehearsed) -> Rehearsed | None:
        specs = self._checkpoint or self.known_whole
        if specs is None:
            return None
        # A shortcut: usually the version lacks only tensors that are never loaded, such as MTP's.
        if version.specs.items() <= specs.items():
            lacking = [name for name in specs if name not in version.specs]
            rest = self._try(specs, [lacking] if lacking else [])
            if rest is not None and not rest.reads:
                return Rehearsed(specs, version.lesson)
        lesson = self._try(specs, [list(specs)])
        return Rehearsed(specs, lesson) if lesson else None

    @functools.cached_property
    def _checkpoint(self) -> Specs | None:
        specs = specs_of_folder(self.engine.folder) if self.engine.folder else None
        held = sum(slot.numel() for slot in self.engine.model.parameters())
        # Ignore a folder with only a token weights file, as for a server with dummy weights.
        is_model = specs and 2 * sum(math.prod(shape) for _, shape in specs.values()) > held
        return specs if is_model else None
