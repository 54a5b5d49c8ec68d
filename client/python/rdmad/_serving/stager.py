"""Checks and stages a version on every rank of a replica. It writes no weights."""

import dataclasses
import functools
import operator
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

from rdmad._client import Client
from rdmad._destination import destination_of
from rdmad._errors import (
    AbortedError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UsageWarning,
)
from rdmad._serving.checkpoint import specs_of_version
from rdmad._serving.checks import listed
from rdmad._serving.engine import Engine
from rdmad._serving.installation import Installation
from rdmad._serving.learner import Learner, Recipe
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, Served, name_version
from rdmad._serving.sameness import Sampler
from rdmad._staged import Staged
from rdmad._versions import Contents
from rdmad._wants import Wants

_GLANCE_SECONDS = 0.25  # How long generation may wait for a listed version's description.
_what_is_asked = operator.attrgetter("model", "version", "run", "strict", "draft")


@dataclasses.dataclass
class Pending:
    """A version that is being staged.

    Attributes:
        installations: The last is for the requested model. One for its draft may come before it.
        is_cleared: The ranks have checked the tensors that none of them reads.
        is_ready: Every rank that staged together with this one has its slices.
    """

    request: Request
    served: Served
    installations: list[Installation]
    sampler: Sampler | None = None
    is_cleared: bool = False
    is_ready: bool = False
    began: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def what(self) -> str:
        return name_version(self.request.model, self.served.version)

    def stages(self) -> list[Staged]:
        return [staged for installation in self.installations for staged in installation.stages]


class _Progress(NamedTuple):
    served: Served
    is_ready: bool
    is_cleared: bool
    unread_bits: int


class Stager:
    """Every rank must make the same calls. Each call fails on all ranks, or on none."""

    def __init__(self, engine: Engine, client: Callable[[], Client]) -> None:
        self.target = Learner(engine)
        self.pending: Pending | None = None
        self._draft = Learner(engine.draft) if engine.draft else None
        self._client = client
        self._cleared: tuple[Recipe, int, bool] | None = None
        self._has_warned_of_draft = False

    def stage(
        self, request: Request, contents: Contents | None, *, wait: bool, is_reader: bool
    ) -> bool:
        """Implements `Updater.stage`."""
        groups = self.target.engine.groups
        try:
            ranks = agree(groups, lambda: self._advance(request, contents, wait, is_reader))
            known = [rank for rank in ranks if rank is not None]
            if len({rank.served for rank in known}) > 1:
                raise AbortedError("the ranks found different newest versions; try again")
            if len(known) < len(ranks):
                return False
            if not all(rank.is_cleared for rank in known):
                unread_bits = functools.reduce(operator.and_, (rank.unread_bits for rank in known))
                agree(groups, lambda: self._clear(unread_bits))
        except Exception:
            self.cancel()
            raise
        assert self.pending is not None
        self.pending.is_ready = all(rank.is_ready for rank in known)
        return self.pending.is_ready

    def open(self, request: Request) -> Pending | None:
        """Does everything that can fail before the first write. None unless all ranks staged it."""

        def open_own() -> Served | None:
            pending = self.pending
            if pending is None or not pending.is_ready or not self._answers(pending, request):
                return None
            for installation in pending.installations:
                installation.open()
            return pending.served

        try:
            opened = set(agree(self.target.engine.groups, open_own))
        except Exception:
            self.cancel()
            raise
        return self.pending if len(opened) == 1 and None not in opened else None

    def cancel(self) -> None:
        pending, self.pending = self.pending, None
        for installation in pending.installations if pending else ():
            installation.close()

    def _advance(
        self, request: Request, contents: Contents | None, wait: bool, is_reader: bool
    ) -> _Progress | None:
        """Returns this rank's progress. Without `wait`, returns None until the version commits."""
        if self.pending is None or not self._answers(self.pending, request):
            self.cancel()
            learner = self._draft if request.draft else self.target
            if learner is None:
                raise InvalidArgumentError("this server has no draft model; leave draft out")
            contents = contents or self._describe(request, wait=wait)
            if contents is None:
                return None
            self.pending = self._begin(learner, request, contents, is_reader)
        pending = self.pending
        arrived = [staged.wait() if wait else staged.ready() for staged in pending.stages()]
        unread = (installation.recipe.unread_bits for installation in pending.installations)
        return _Progress(
            pending.served,
            all(arrived),
            pending.is_cleared,
            functools.reduce(operator.and_, unread),
        )

    def _answers(self, pending: Pending, request: Request) -> bool:
        if _what_is_asked(request) != _what_is_asked(pending.request):
            return False
        if not all(installation.is_current() for installation in pending.installations):
            return False
        # A restarted trainer may have pushed the same number in a new run.
        versions = self._client().versions(request.model) if request.run is None else []
        return {entry.run for entry in versions} <= {pending.served.run}

    def _describe(self, request: Request, *, wait: bool) -> Contents | None:
        client, least = self._client(), request.version or 0
        if not wait and all(entry.version < least for entry in client.versions(request.model)):
            return None
        timeout = request.timeout if wait else min(request.timeout, _GLANCE_SECONDS)
        try:
            return client.describe(
                request.model, version=request.version, run=request.run, timeout=timeout
            )
        except DeadlineExceededError:
            if wait:
                raise
            return None  # The listed version is an earlier job's, or is not described yet.

    def _begin(
        self, learner: Learner, request: Request, contents: Contents, is_reader: bool
    ) -> Pending:
        specs = specs_of_version(contents)
        pending = Pending(request, Served(contents.run, contents.version), [])

        def stage(wants: Wants) -> Staged:
            # Not strict, because a rank stages in parts. Findings checks them together.
            return self._client()._stage_into(
                request.model,
                destination_of(wants),
                version=contents.version,
                run=contents.run,
                strict=False,
                timeout=request.timeout,
                observer=not is_reader,
            )

        def add(learner: Learner) -> None:
            learner.engine.check()
            recipe = learner.learn(pending.what, specs)
            if recipe.findings is not None:
                recipe.findings.enforce(pending.what, strict=request.strict)
            pending.installations.insert(
                0, Installation(learner, recipe, request, pending.served, stage)
            )

        add(learner)
        # With no direct copies, the load may replace parameters, which a Sampler would keep alive.
        if pending.installations[-1].recipe.plan.direct:
            pending.sampler = Sampler(learner.engine.model)
        if learner is self.target and self._draft and self._draft.engine.is_in_targets_checkpoint:
            try:
                add(self._draft)
            except (InvalidArgumentError, FailedPreconditionError) as error:
                # A stale draft is safe: the target checks its proposals.
                self._warn_of_draft(error)
        return pending

    def _warn_of_draft(self, error: Exception) -> None:
        if not self._has_warned_of_draft:
            self._has_warned_of_draft = True
            message = f"the draft keeps its weights, so it will guess worse in time: {error}"
            warnings.warn(message, UsageWarning, stacklevel=1)

    def _clear(self, unread_bits: int) -> None:
        """Raises or warns about the tensors that no rank reads."""
        pending = self.pending
        assert pending is not None
        recipe, strict = pending.installations[-1].recipe, pending.request.strict
        if recipe.findings is not None and self._cleared != (recipe, unread_bits, strict):
            bits = zip(recipe.specs, reversed(f"{unread_bits:b}"), strict=False)
            unread = [name for name, bit in bits if bit == "1"]
            news = recipe.findings.enforce_unread(pending.what, unread, strict=strict)
            if news and self.target.engine.sees_all_ranks:
                message = f"no rank reads {listed(news)} of {pending.what}; see that none is needed"
                warnings.warn(message, UsageWarning, stacklevel=1)
            self._cleared = recipe, unread_bits, strict
        pending.is_cleared = True
