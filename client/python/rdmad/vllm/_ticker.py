"""Tells a following engine when to poll its workers for news, since each poll delays a step."""

import contextlib
import threading
import time
from collections.abc import Callable

from rdmad._client import Client, connect
from rdmad._errors import NotFoundError

_TICK_SECONDS = 0.02  # The least time between ticks.
_ALERT_SECONDS = 1.0  # How long to keep ticking after any news, so that the workers hear it too.
_QUIET_SECONDS = 3.0  # Between ticks with no news, which find a new run and retry failures.
_BLIND_SECONDS = 0.25  # Between ticks, while this node's daemon does not answer.


class Ticker:
    """Calls `tick` on a thread of its own, and waits for `done` before the next call."""

    def __init__(self, model: str, tick: Callable[[], None]) -> None:
        self._model, self._tick = model, tick
        self._done, self._woken = threading.Event(), threading.Event()
        self._alert_until = time.monotonic() + _ALERT_SECONDS
        self._client: Client | None = None
        for run in (self._keep_ticking, self._watch):
            threading.Thread(target=run, name="rdmad-ticker", daemon=True).start()

    def done(self, *, had_news: bool) -> None:
        if had_news:
            self._alert_until = time.monotonic() + _ALERT_SECONDS
        self._done.set()

    def _keep_ticking(self) -> None:
        while True:
            is_quiet = time.monotonic() > self._alert_until
            is_unprompted = is_quiet and not self._woken.wait(_QUIET_SECONDS)
            self._woken.clear()
            self._done.clear()
            self._tick()
            self._done.wait()
            if is_unprompted and time.monotonic() < self._alert_until and self._client:
                self._client.close()  # Restart `_watch`, which may be waiting in an earlier run.
            time.sleep(_TICK_SECONDS)

    def _watch(self) -> None:
        while True:
            try:
                with connect() as self._client:
                    while True:
                        self._await_commit(self._client)
            except Exception:  # Under Ray, the engine's node need not have a daemon.
                self._woken.set()
                time.sleep(_BLIND_SECONDS)

    def _await_commit(self, client: Client) -> None:
        versions = client.versions(self._model)
        following = versions[-1].version + 1 if versions else None
        with contextlib.suppress(NotFoundError):  # The trainer's numbers have gaps.
            client.describe(self._model, version=following, timeout=None)
        self._alert_until = time.monotonic() + _ALERT_SECONDS
        self._woken.set()
        time.sleep(_TICK_SECONDS)
