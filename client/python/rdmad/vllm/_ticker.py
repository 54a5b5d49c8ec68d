"""Tells a following engine when to ask its workers for news, since each asking delays a step."""

import contextlib
import threading
import time
from collections.abc import Callable

from rdmad._client import Client, connect
from rdmad._errors import DeadlineExceededError, NotFoundError

_TICK_SECONDS = 0.02
_ALERT_SECONDS = 1.0  # After any news, for the workers to hear it too.
_QUIET_SECONDS = 3.0  # Between ticks with no news. Those find a new run, and retry a failure.
_BLIND_SECONDS = 0.25  # Between ticks, while this node's daemon does not answer.


class Ticker:
    """Calls `tick` on a thread of its own, and then waits for `done`."""

    def __init__(self, model: str, tick: Callable[[], None]) -> None:
        self._model, self._tick = model, tick
        self._done = threading.Event()
        self._alert_until = time.monotonic() + _ALERT_SECONDS
        self._client: Client | None = None
        self._newest: tuple[str, int] | None = None
        threading.Thread(target=self._run, name="rdmad-ticker", daemon=True).start()

    def done(self, *, had_news: bool) -> None:
        if had_news:
            self._alert_until = time.monotonic() + _ALERT_SECONDS
        self._done.set()

    def _run(self) -> None:
        while True:
            self._done.clear()
            self._tick()
            self._done.wait()
            time.sleep(_TICK_SECONDS)
            if time.monotonic() > self._alert_until:
                try:
                    self._await_news()
                except Exception:  # Under Ray, the engine's node need not have a daemon.
                    time.sleep(_BLIND_SECONDS)

    def _await_news(self) -> None:
        self._client = client = self._client or connect()
        if not self._has_changed(client):
            following = 0 if self._newest is None else self._newest[1] + 1
            with contextlib.suppress(DeadlineExceededError, NotFoundError):
                client.describe(self._model, version=following, timeout=_QUIET_SECONDS)
            self._has_changed(client)

    def _has_changed(self, client: Client) -> bool:
        versions = client.versions(self._model)
        earlier = self._newest
        self._newest = (versions[-1].run, versions[-1].version) if versions else None
        if self._newest != earlier:
            self._alert_until = time.monotonic() + _ALERT_SECONDS
        return self._newest != earlier
