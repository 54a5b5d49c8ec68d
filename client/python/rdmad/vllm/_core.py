"""rdmad's part in the core of vLLM's engine, which alone sees requests, caches and sleep."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rdmad._errors import Error, InvalidArgumentError
from rdmad._serving.follower import State
from rdmad._serving.request import Request, StartUp, parse
from rdmad.vllm import _calls
from rdmad.vllm._lora_path import parse_path
from rdmad.vllm._pauses import Pauses
from rdmad.vllm._ticker import Ticker
from rdmad.vllm._wrapping import wrap_method

_log = logging.getLogger("rdmad")
_KEY = "_rdmad"
_TICK = object()  # As the type of a request in the core's queue.


class Core:
    """Every method runs on the core's thread, between steps."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._pauses = Pauses(core)
        self._adapters: dict[int, str] = {}  # The name of each that has been added.
        self._ticker: Ticker | None = None
        self._is_tick_due = False
        load = core.vllm_config.load_config
        options = load.model_loader_extra_config if load.load_format == "rdmad" else None
        self._start_up = parse(StartUp, options or {})
        wrap_method(core.model_executor, "sleep", self._on_sleep)
        wrap_method(core, "wake_up", self._on_wake_up)
        if load.load_format == "rdmad":
            self._publish_version()

    @staticmethod
    def of(core: Any) -> "Core":
        if _KEY not in vars(core):
            vars(core)[_KEY] = Core(core)
        ours: Core = vars(core)[_KEY]
        return ours

    def call(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        """A method of the workers that writes nothing."""
        return self._on_workers(_calls.method, name, args, kwargs)

    def update(self, name: str, args: Any, kwargs: Any, options: Any) -> Any:
        """A method of the workers that installs what `options` ask for."""

        def install() -> list[Any]:
            try:
                results = self.call(name, args, kwargs)
            except Exception:
                self._end_session()
                raise
            if name != "update_weights":  # There the caller ends the session.
                self._end_session()
            self._publish_version()
            return results

        try:
            if not isinstance(options, dict):
                raise InvalidArgumentError("give all workers one update_info, as a dict")
            if self._start_up.follow and not options.get("draft"):
                raise InvalidArgumentError("this server follows its trainer by itself; only push")
            request = parse(Request, options)
            self._pauses.check()
            self._on_workers(_calls.stage, options)  # So a refusal disturbs no request.
        except Exception:
            self._end_session()
            raise
        return self._pauses.around(request, install)

    def reload(self, reload: Callable[[], Any]) -> Any:
        """vLLM's own `reload_weights`."""
        if self._core.vllm_config.load_config.load_format != "rdmad":
            results = reload()
            self._pauses.trust()
            return results
        self._on_workers(_calls.version)  # It tells the loader of the draft.

        def install() -> Any:
            results = reload()
            self._publish_version()
            return results

        return self._pauses.around(self._start_up, install)

    def add_lora(self, lora_request: Any) -> Any:
        number, name = lora_request.lora_int_id, lora_request.lora_name
        request = parse_path(lora_request.lora_path)

        def add() -> bool:
            self._on_workers(_calls.add_lora, lora_request)
            self._adapters[number] = name
            return True

        # A prefix is cached under its adapter's name, so a new name makes nothing stale.
        is_swap = name in self._adapters.values() or number in self._core.list_loras()
        return self._pauses.around(request, add) if is_swap else add()

    def follow_in_loop(self) -> None:
        """For a core that has a process of its own."""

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
        """For a core that its caller steps. It never waits for requests to finish."""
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
            if self._pauses.has_weights and not self._pauses.is_waiting:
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
        self._on_workers(_calls.switch)
        self._publish_version()

    def _on_sleep(self, sleep: Callable[[int], None], level: int = 1) -> None:
        if self._pauses.has_weights:
            self._on_workers(_calls.before_sleep, self._start_up.follow, level >= 2)
        sleep(level)

    def _on_wake_up(self, wake_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No step runs before this returns, and the sleep has cleared the caches."""
        had_weights = self._pauses.has_weights
        result = wake_up(*args, **kwargs)
        if self._start_up.follow and self._pauses.has_weights and not had_weights:
            try:
                self._on_workers(_calls.catch_up)
                self._publish_version()
            except Error as error:
                if not self._is_whole():
                    raise
                _log_failure(error)
            finally:
                self._pauses.settle()
        return result

    def _is_whole(self) -> bool:
        return all(self._on_workers(_calls.is_whole))

    def _end_session(self) -> None:
        if self._is_whole():
            self._on_workers(_calls.end_session)

    def _publish_version(self) -> None:
        """vLLM gives it with each output, in the releases that have one."""
        version = self._on_workers(_calls.version)[0]
        if version is not None and hasattr(self._core, "set_weight_version"):
            self._core.set_weight_version(str(version))

    def _on_workers(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return _calls.on_workers(self._core.model_executor, function, *args)


def _log_failure(error: BaseException | None) -> None:
    if error is not None:
        _log.error("The engine has not caught up with its trainer: %s", error)
