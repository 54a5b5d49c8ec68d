"""Keeps a replica on its trainer's newest version, with no call from the trainer."""

import dataclasses
import enum
import logging
import socket
import threading
import time
import uuid
from typing import NamedTuple

from rdmad._errors import DeadlineExceededError, Error, InvalidArgumentError, NotFoundError
from rdmad._report import PullReport
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, Served
from rdmad._serving.updater import Updater
from rdmad._staged import Staged
from rdmad._versions import Contents
from rdmad._wants import Wants

_log = logging.getLogger("rdmad")
# The backoff after a failed switch. It doubles, so that a lasting fault does not slow every step.
_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 30.0


class State(enum.Enum):
    CURRENT = "current"  # There is nothing to do.
    STAGING = "staging"
    READY = "ready"  # Every rank has a newer version: call `switch`.


class _Offer(NamedTuple):
    """The newest version that the replica's subscription has offered."""

    served: Served
    contents: Contents
    staged: Staged  # Has no tensors. Confirming it lists this rank as serving the version.


@dataclasses.dataclass
class _Setback:
    """A version that could not be loaded, and when to try it again."""

    served: Served
    delay_seconds: float
    until: float


class Follower:
    """Follows a trainer, on one rank of a replica.

    A background thread listens for versions. The engine's own thread stages and installs them,
    between steps. All ranks must create the Follower together, and call `advance`, `switch` and
    `catch_up` together.

    Args:
        replica: The group's name in `readers`. By default, a name is generated.
    """

    def __init__(self, updater: Updater, request: Request, replica: str | None = None) -> None:
        self.request = request
        self._updater = updater
        own = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        names = agree(updater.engine.groups, lambda: own)
        self._group, self._rank, self._size = replica or names[0], names.index(own), len(names)
        self._offer: _Offer | None = None  # Only the background thread sets this.
        self._confirmed: _Offer | None = None
        self._chosen: _Offer | None = None
        self._setback: _Setback | None = None
        self._closed = threading.Event()
        updater.is_reader = False
        updater.rehearse_ahead()
        threading.Thread(target=self._listen, name="rdmad-follower", daemon=True).start()

    def has_news(self) -> bool:
        """Whether `advance` has anything to do. It is purely local, so any step may call it."""
        offer = self._offer
        if offer is None or self._chosen is not None:
            return offer is not None
        if offer.served == self._updater.serving:
            return offer is not self._confirmed
        return self._is_due(offer)

    def advance(self) -> State:
        """Advances staging, with the same result on every rank. Waits for no transfer.

        Failures are logged, not raised.
        """
        offer = self._offer
        self._report(offer)
        if self._chosen is None:
            due = offer.served if offer is not None and self._is_due(offer) else None
            wishes = set(agree(self._updater.engine.groups, lambda: due))
            if offer is None or wishes != {offer.served}:
                return State.CURRENT if wishes == {None} else State.STAGING
            # Keep this choice even if newer versions come, or a fast trainer would starve us.
            self._chosen = offer
        chosen = self._chosen
        try:
            request = self.request.at(chosen.served)
            is_ready = self._updater.stage(request, wait=False, contents=chosen.contents)
        except Exception as error:
            self._give_up(chosen, error)
            return State.CURRENT
        return State.READY if is_ready else State.STAGING

    def switch(self) -> PullReport | None:
        """Installs after READY. Returns None on failure: then check `Updater.is_whole`."""
        chosen, self._chosen = self._chosen, None
        if chosen is None:
            return None
        try:
            report = self._updater.install(self.request.at(chosen.served))
        except Exception as error:
            self._give_up(chosen, error)
            return None
        self._report(chosen)
        return report

    def catch_up(self) -> PullReport | None:
        """Waits for the newest version and installs it, unless it is already being served.

        If this raises, check `Updater.is_whole`.
        """
        self.suspend()
        updater, request = self._updater, self.request

        def is_behind() -> bool:
            if updater.serving is None:
                return True
            versions = updater.client().versions(request.model)
            newest = Served(versions[-1].run, versions[-1].version) if versions else None
            return newest is not None and newest != updater.serving

        if not any(agree(updater.engine.groups, is_behind)):
            return None
        try:
            report = updater.start(request)
        except Error:
            updater.restore()  # If a sleep discarded the weights, the old version beats none.
            raise
        finally:
            self._report(self._offer)
        return report

    def suspend(self) -> None:
        """Releases what is staged, as before a sleep."""
        self._chosen = None
        self._updater.cancel()

    def close(self) -> None:
        self._closed.set()
        self._updater.close()

    def _is_due(self, offer: _Offer) -> bool:
        serving, setback = self._updater.serving, self._setback
        if serving and serving.run == offer.served.run and serving.version >= offer.served.version:
            return False
        return not (setback and setback.served == offer.served and time.monotonic() < setback.until)

    def _report(self, offer: _Offer | None) -> None:
        if offer and offer is not self._confirmed and offer.served == self._updater.serving:
            self._confirmed = offer
            offer.staged._confirm(is_ending=False)

    def _give_up(self, offer: _Offer, error: Exception) -> None:
        self._chosen = None
        delay_seconds = _FIRST_RETRY_SECONDS
        if self._setback is not None and self._setback.served == offer.served:
            delay_seconds = min(2 * self._setback.delay_seconds, _LAST_RETRY_SECONDS)
        if isinstance(error, InvalidArgumentError):  # Only another version can help.
            delay_seconds = _LAST_RETRY_SECONDS
        self._setback = _Setback(offer.served, delay_seconds, time.monotonic() + delay_seconds)
        _log.error("This replica cannot switch to version %d: %s", offer.served.version, error)

    def _listen(self) -> None:
        while not self._closed.is_set():
            try:
                self._take_offers()
            except Exception as error:
                if not self._closed.is_set():
                    _log.error("This replica is not hearing of new versions: %s", error)
                self._closed.wait(_FIRST_RETRY_SECONDS)

    def _take_offers(self) -> None:
        client, request = self._updater.client(), self.request
        with client.subscribe(
            request.model,
            Wants({}),
            group=self._group,
            rank=self._rank,
            size=self._size,
            run=request.run,
            strict=False,
        ) as offers:
            while True:
                try:
                    staged = offers.wait()
                    served = Served(staged.run, staged.version)
                    contents = client.describe(request.model, **served._asdict())
                except (DeadlineExceededError, NotFoundError):
                    continue  # The trainer is slow, or the version has retired already.
                self._offer = _Offer(served, contents, staged)
