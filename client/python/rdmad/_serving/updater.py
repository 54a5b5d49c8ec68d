"""Updates every rank of an inference engine to a version, or no rank."""

import collections
import contextlib
import dataclasses
import logging
import time
from typing import Any, NamedTuple

from rdmad._client import Client
from rdmad._errors import (
    AbortedError,
    DataLossError,
    Error,
    FailedPreconditionError,
    NotFoundError,
)
from rdmad._report import PullReport
from rdmad._serving import sameness
from rdmad._serving.connection import Connection
from rdmad._serving.engine import Engine
from rdmad._serving.learner import Learner
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, Served
from rdmad._serving.stager import Pending, Stager
from rdmad._versions import Contents

_log = logging.getLogger("rdmad")
_RESTORE_SECONDS = 60  # The timeout for restoring the last version after a failed install.
_START_TRIES = 3


class _Loaded(NamedTuple):
    """The version that a model last loaded."""

    request: Request
    served: Served
    sample: list[Any]


class _HalfWrittenError(Exception):
    pass


class Updater:
    """Every rank of a replica must make the same calls. Each call fails on all ranks, or on none.

    Attributes:
        is_reader: Whether its installs show in `readers`. False under a Follower, which reports
            them itself.
    """

    def __init__(self, engine: Engine) -> None:
        self.is_reader = True
        self._connection = Connection()
        self._stager = Stager(engine, self.client)
        self._loaded: dict[Learner, _Loaded] = {}
        self._broken: set[Learner] = set()

    @property
    def engine(self) -> Engine:
        return self._stager.target.engine

    @property
    def is_whole(self) -> bool:
        """False while the model must not run: after a half-finished install, or `discard`."""
        return not self._broken

    @property
    def serving(self) -> Served | None:
        """None until the first install, and while the model is not whole."""
        loaded = self._loaded.get(self._stager.target) if self.is_whole else None
        return loaded and loaded.served

    def client(self) -> Client:
        """Returns the client, connecting if needed. Any thread may call this."""
        return self._connection.client()

    def rebind(self, engine: Engine) -> None:
        """Switches to a new Engine for the same model, when it begins to serve after start-up."""
        self.cancel()
        earlier, self._stager = self._stager.target, Stager(engine, self.client)
        self._stager.target.known_whole = earlier.known_whole
        if loaded := self._loaded.pop(earlier, None):  # Sample again: the weights were converted.
            sample = sameness.Sampler(engine.model).sample()
            self._loaded[self._stager.target] = loaded._replace(sample=sample)

    def rehearse_ahead(self) -> None:
        """Rehearses the first version's layout now, so that a later update need not."""
        target = self._stager.target
        if target.known_whole is not None:
            with contextlib.suppress(Error):  # The update will meet the error again, and report it.
                target.learn("the first version", target.known_whole)

    def stage(self, request: Request, *, wait: bool, contents: Contents | None = None) -> bool:
        """Starts to fetch this rank's slices, if needed. Returns whether all ranks have theirs.

        Args:
            contents: The version's contents, if the caller has them.
        """
        self._check_can_mend(request)
        return self._stager.stage(request, contents, wait=wait, is_reader=self.is_reader)

    def install(self, request: Request) -> PullReport:
        """Installs a version. After an error the model is unchanged if `is_whole` (WHOLE)."""
        try:
            return self._install(request)
        except _HalfWrittenError as error:
            raise self._recover(str(error)) from error.__cause__

    def start(self, request: Request) -> PullReport:
        """Like `install`, but retries if the newest version changes while the ranks look for it."""
        for _ in range(_START_TRIES - 1):
            with contextlib.suppress(AbortedError, NotFoundError):
                self.stage(request, wait=True)
                break
        return self.install(request)

    def discard(self) -> None:
        """Records that the engine has thrown its weights away, as in a deep sleep."""
        self.cancel()
        self._broken.add(self._stager.target)

    def restore(self) -> None:
        """Tries to bring a model that is not whole back to the version that it last served."""
        for learner, last in list(self._loaded.items()):
            if learner in self._broken:
                again = last.request.at(last.served)
                with contextlib.suppress(Error, _HalfWrittenError):
                    self._install(dataclasses.replace(again, timeout=_RESTORE_SECONDS, verify=None))
        if not self.is_whole:
            self.close()  # Leave `readers`, which would list the old version (CURRENT).

    def forget(self) -> None:
        """Records that the engine has loaded weights from elsewhere, and serves no version."""
        self.close()
        self._broken.clear()
        self._loaded.clear()

    def cancel(self) -> None:
        self._stager.cancel()

    def close(self) -> None:
        """Disconnects, which removes this rank from `readers`. A later call connects again."""
        self.cancel()
        self._connection.close()

    def _check_can_mend(self, request: Request) -> None:
        if not (request.strict or self.is_whole):
            raise FailedPreconditionError(
                "the model's weights are not whole, so a partial update cannot mend them; update "
                "with strict left on"
            )

    def _install(self, request: Request) -> PullReport:
        self._check_can_mend(request)
        began = time.monotonic()
        # Try `open` first, so that a replica that has staged needs only two collectives.
        if (pending := self._stager.open(request)) is None:
            self.stage(request, wait=True)
            began = time.monotonic()
            if (pending := self._stager.open(request)) is None:
                self.cancel()
                raise AbortedError("the run or the engine's layout has just changed; try again")
        learners = [installation.learner for installation in pending.installations]
        sample: list[Any] = []

        def write() -> bool:
            """Writes the model, and returns whether its sample is unchanged."""
            for installation in pending.installations:
                installation.write(self.client(), verify=request.verify)
            sampler = pending.sampler or sameness.Sampler(learners[-1].engine.model)
            sample.extend(sampler.sample())
            last = self._loaded.get(learners[-1])
            return last is not None and sameness.are_same(last.sample, sample)

        with contextlib.ExitStack() as stack:
            stack.callback(self.cancel)
            self._broken.update(learners)
            try:
                is_same = all(agree(self.engine.groups, write))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise _HalfWrittenError(f"loading {pending.what} failed ({cause})") from error
            self._broken.difference_update(learners)
            self._adopt(pending, sample, is_same=is_same)
            return _report(pending, time.monotonic() - began)

    def _adopt(self, pending: Pending, sample: list[Any], *, is_same: bool) -> None:
        installation = pending.installations[-1]
        learner = installation.learner
        last = self._loaded.get(learner)
        self._loaded[learner] = _Loaded(pending.request, pending.served, sample)
        if pending.request.strict and learner.known_whole is None:
            learner.known_whole = installation.recipe.specs
        if self.is_reader:
            installation.confirm()
        if is_same and last is not None and last.served != pending.served:
            # Log, because a filter could turn a Python warning into a failure of this update.
            _log.warning(
                "%s has the same bytes as version %d, in a sample from every parameter; see that "
                "the trainer pushes the weights that it trains",
                pending.what,
                last.served.version,
            )

    def _recover(self, failure: str) -> Error:
        self.restore()
        if not self.is_whole:
            return DataLossError(
                f"{failure}, and the model may be partly written; it serves nothing until an "
                "update succeeds"
            )
        serving = self.serving
        back = f"version {serving.version}" if serving else "the earlier draft"
        return AbortedError(f"{failure}, so {back} is back")


def _report(pending: Pending, install_seconds: float) -> PullReport:
    """Combines the reports of all of a rank's stages."""
    reports = [staged.wait() for staged in pending.stages()]
    by_transport: collections.Counter[str] = collections.Counter()
    for report in reports:
        by_transport.update(report.bytes_by_transport)
    findings = pending.installations[-1].recipe.findings
    slowest = max(reports, key=lambda report: report.transfer_seconds)
    total = dataclasses.replace(
        slowest,
        bytes=sum(report.bytes for report in reports),
        bytes_by_transport=dict(by_transport),
        wire_bytes=sum(report.wire_bytes for report in reports),
        gpu_bytes=sum(report.gpu_bytes for report in reports),
        routes=list(dict.fromkeys(route for report in reports for route in report.routes)),
        seconds=time.monotonic() - pending.began,
        install_seconds=install_seconds,
        missing=list(findings.unfilled) if findings else [],
        unread=list(findings.unread) if findings else [],
    )
    _log.info("Loaded version %d, from %d bytes", total.version, total.bytes)
    return total
