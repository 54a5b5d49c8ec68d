"""rdmad's part in the core of vLLM's engine, which alone sees requests, caches and sleep."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from rdmad._errors import Error, InvalidArgumentError
from rdmad._serving.follower import State
from rdmad._serving.request import Request, StartUp, parse
from rdmad.vllm import _calls
from rdmad.vllm._lora_roster import Roster
from rdmad.vllm._pauses import Pauses
from rdmad.vllm._ticker import Ticker
from rdmad.vllm._wrapping import wrap_method

_log = logging.getLogger("rdmad")
_TICK = object()  # A request type of our own, for the core's input queue.


class Core:
    """Every method runs on the core's thread, between steps."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._pauses = Pauses(core)
        self.adapters = Roster(core, self._pauses)
        self._ticker: Ticker | None = None
        self._is_tick_due = False
        load = core.vllm_config.load_config
        options = load.model_loader_extra_config if load.load_format == "rdmad" else None
        self._start_up = parse(StartUp, options or {})
        wrap_method(core.model_executor, "sleep", self._on_sleep)
        wrap_method(core, "wake_up", self._on_wake_up)
        if load.load_format == "rdmad":
            self._take_stock()

    def stage(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        """Calls a workers' method that only stages. It needs the weights awake, to rehearse."""
        self._pauses.check_awake()
        return self._on_workers(_calls.method, name, args, kwargs)

    def update(self, name: str, args: Any, kwargs: Any, options: Any) -> Any:
        """Calls a workers' method that installs what `options` ask for."""

        def install() -> list[Any]:
            with self._changing_weights():
                results = self._on_workers(_calls.method, name, args, kwargs)
            if name != "update_weights":  # With update_weights, the caller ends the session.
                self._on_workers(_calls.end_session)
            return results

        def end_if_failed(done: Future[Any]) -> None:
            if done.exception() is not None:
                self._on_workers(_calls.end_session)

        try:
            if not isinstance(options, dict):
                raise InvalidArgumentError("give all workers one update_info, as a dict")
            if self._start_up.follow and not options.get("draft"):
                raise InvalidArgumentError("this server follows its trainer by itself; only push")
            request = parse(Request, options)
            self._pauses.check()
            # Stage first, so that a refusal pauses nothing.
            self._on_workers(_calls.stage, options)
            results = self._pauses.around(request, install)
        except Exception:
            self._on_workers(_calls.end_session)
            raise
        if isinstance(results, Future):
            results.add_done_callback(end_if_failed)
        return results

    def reload(self, reload: Callable[[], Any]) -> Any:
        """Runs vLLM's `reload_weights`, on a server whose loader is rdmad's."""
        self._on_workers(_calls.standing)  # This tells the loader about the draft.

        def install() -> Any:
            with self._changing_weights():
                return reload()

        return self._pauses.around(self._start_up, install)

    def note_other_weights(self) -> None:
        """Records that vLLM has loaded weights from elsewhere."""
        with self._pauses.holding(), self._changing_weights():
            self._on_workers(_calls.forget)

    def follow_in_loop(self) -> None:
        """Starts following, for a core that runs its own loop in its own process."""

        def handle(handle_request: Callable[..., None], kind: Any, request: Any) -> None:
            if kind is _TICK:
                self._tick()
            else:
                handle_request(kind, request)

        if self._start_up.follow and self._ticker is None:
            wrap_method(self._core, "_handle_client_request", handle)
            queue = self._core.input_queue
            self._ticker = Ticker(self._start_up.model, lambda: queue.put((_TICK, None)))

    def follow_at_step(self) -> None:
        """Follows at each step, for a core that its caller steps. Never waits for requests."""
        if self._start_up.follow and self._ticker is None:
            self._ticker = Ticker(self._start_up.model, lambda: setattr(self, "_is_tick_due", True))
            self._is_tick_due = True
        must_wait = self._start_up.in_flight == "finish" and self._core.scheduler.running
        if self._is_tick_due and not must_wait:
            self._is_tick_due = False
            self._tick()

    def _tick(self) -> None:
        has_news = False
        try:
            if self._pauses.has_weights and not self._pauses.is_busy:
                has_news = any(self._on_workers(_calls.has_news))
            if has_news and self._on_workers(_calls.advance)[0] is State.READY:
                switched = self._pauses.around(self._start_up, self._switch)
                if isinstance(switched, Future):
                    switched.add_done_callback(lambda done: _log_failure(done.exception()))
        except Exception as error:
            _log_failure(error)
        finally:
            if self._ticker is not None:
                self._ticker.done(had_news=has_news)

    def _switch(self) -> None:
        with self._changing_weights():
            self._on_workers(_calls.switch)

    def _on_sleep(self, sleep: Callable[[int], None], level: int = 1) -> None:
        if self._pauses.has_weights:
            self._on_workers(_calls.before_sleep, self._start_up.follow, level >= 2)
        sleep(level)

    def _on_wake_up(self, wake_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Catches up on waking. No step runs until this returns, and sleep cleared the caches."""
        was_ready = self._pauses.has_weights and self._is_whole()
        with self._pauses.holding():
            result = wake_up(*args, **kwargs)
            if self._start_up.follow and self._pauses.has_weights and not was_ready:
                self._catch_up()
        return result

    def _catch_up(self) -> None:
        had_none = not self._is_whole()
        try:
            with self._changing_weights():
                self._on_workers(_calls.catch_up)
                if had_none and (draft := self._start_up.draft_model):
                    request = Request(model=draft, draft=True, timeout=self._start_up.timeout)
                    self._on_workers(_calls.reload_draft, request)
        except Error as error:
            if not self._is_whole():
                raise
            _log_failure(error)

    @contextlib.contextmanager
    def _changing_weights(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._take_stock()

    def _take_stock(self) -> None:
        ranks = self._on_workers(_calls.standing)
        self._pauses.note_wholeness(is_whole=all(rank.is_whole for rank in ranks))
        # Releases that have a weight version report it with each output.
        if ranks[0].version is not None and hasattr(self._core, "set_weight_version"):
            self._core.set_weight_version(str(ranks[0].version))

    def _is_whole(self) -> bool:
        return all(rank.is_whole for rank in self._on_workers(_calls.standing))

    def _on_workers(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return _calls.on_workers(self._core.model_executor, function, *args)


def _log_failure(error: BaseException | None) -> None:
    if error is not None:
        _log.error("The engine has not caught up with its trainer: %s", error)
