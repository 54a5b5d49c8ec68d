"""The staging and install of one version into one model, on one rank."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from rdmad._client import Client
from rdmad._errors import (
    DataLossError,
    DeadlineExceededError,
    NotFoundError,
    UnavailableError,
)
from rdmad._serving.checks import listed
from rdmad._serving.learner import Learner, Recipe
from rdmad._serving.request import Request, Served, name_version
from rdmad._serving.routes import shards_of
from rdmad._staged import Staged
from rdmad._wants import Wants

_log = logging.getLogger("rdmad")


class Installation:
    """Starts to stage when it is created. Then call `open`, `write` and `confirm`, in that order.

    Args:
        stage: Starts to stage the given wants of the version.
    """

    def __init__(
        self,
        learner: Learner,
        recipe: Recipe,
        request: Request,
        served: Served,
        stage: Callable[[Wants], Staged],
    ) -> None:
        self.learner, self.recipe = learner, recipe
        self._request, self._served = request, served
        self._what = name_version(request.model, served.version)
        self._direct = stage(recipe.direct.wants) if recipe.plan.direct else None
        self._loaded = stage(recipe.loader.wants) if recipe.plan.batches else None
        self.stages = [staged for staged in (self._direct, self._loaded) if staged is not None]
        self.stages = self.stages or [stage(Wants({}))]  # An empty stage still lists this reader.
        self._twins = stage(recipe.twins.wants) if recipe.twins else None
        self.stages += [self._twins] if self._twins else []
        self._pairs: Iterator[tuple[str, Any]] | None = None

    def is_current(self) -> bool:
        return self.recipe.layout == self.learner.engine.layout()

    def open(self) -> None:
        """Does everything that can fail before the first write (WHOLE). It may be repeated."""
        engine, recipe, strict = self.learner.engine, self.recipe, self._request.strict
        engine.check()
        if recipe.twins and self._twins:
            recipe.twins.check(self._what, self._twins)
        if self._direct is not None:
            recipe.direct.prepare(engine.destinations())
        if self._loaded is not None and self._pairs is None:
            if recipe.findings is None:
                values = {name: views[0] for name, views in self._loaded._map("torch").items()}
                findings = self.learner.examine(self._what, recipe.specs, values)
                findings.enforce(self._what, strict=strict)
                findings.enforce_unread(self._what, findings.unread, strict=strict)
            self._pairs = self._loaded.read()  # This allocates the window's memory.

    def write(self, client: Client, *, verify: bool | None) -> None:
        """Writes the model. If this raises, the model may be partly written.

        Args:
            verify: Whether to verify the result. None verifies until that has succeeded once.
        """
        engine, recipe = self.learner.engine, self.recipe
        must_prove = not recipe.is_proved if verify is None else verify
        with torch.no_grad(), engine.reloading():
            destinations = engine.destinations()
            if self._direct is not None:
                recipe.direct.write(self._direct, destinations)
            for feed in recipe.loader.feeds(self._pairs or iter(())):
                engine.load(feed)
            # Verify now, before the engine converts the weights for its kernels.
            proved_bytes = self._prove(client, destinations) if must_prove else None
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The loader's kernels may still be reading the window.
        if proved_bytes is not None:
            kept = engine.kept_as_loaded()
            more = self._prove(client, {n: t for n, t in kept.items() if n not in destinations})
            proved_bytes = None if more is None else proved_bytes + more
        if must_prove:
            recipe.is_proved = proved_bytes is not None
        if proved_bytes is not None:
            _log.info("Verified %d bytes against %s", proved_bytes, self._what)

    def confirm(self) -> None:
        self.stages[0]._confirm(is_ending=False)

    def close(self) -> None:
        self._pairs = None
        for staged in self.stages:
            staged.close()

    def _prove(self, client: Client, slots: Mapping[str, Any]) -> int | None:
        """Verifies the slots.

        Returns the bytes that match, or None if the holders do not answer.
        """
        plan = self.recipe.plan
        fitting = {name for name in plan.layouts if plan.fits(name, slots)}
        copies = [copy for copy in plan.provable if copy.slot in fitting]
        if not copies:
            return 0
        try:
            differing = client.verify(
                self._request.model,
                shards_of(self.recipe.specs, copies, slots),
                self._served.version,
                run=self._served.run,
                timeout=self._request.timeout,
            )
        except (NotFoundError, UnavailableError, DeadlineExceededError) as error:
            _log.warning("%s could not be verified, so the next will be: %s", self._what, error)
            return None
        if differing:
            raise DataLossError(
                f"the model's {listed(differing)} differ from those of {self._what}"
            )
        return sum(copy.place.size_bytes for copy in copies)
