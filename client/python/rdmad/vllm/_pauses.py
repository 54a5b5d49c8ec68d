"""Pauses an engine while its weights change, and clears the caches that go stale (CURRENT)."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from vllm.v1.engine import EngineCoreRequestType

from rdmad._errors import FailedPreconditionError
from rdmad._serving.request import Request
from rdmad.vllm._wrapping import wrap_method

_PAUSE_MODES = {"continue": "keep", "finish": "wait", "abort": "abort"}


class _Holder(enum.Enum):
    """Who is responsible for ending a pause."""

    USER = enum.auto()  # Also the value while there is no pause.
    RDMAD = enum.auto()


class Pauses:
    """Runs on the thread of the engine's core, between steps.

    Attributes:
        is_busy: An update is under way, or is waiting for requests to stop.
    """

    def __init__(self, core: Any) -> None:
        self.is_busy = False
        self._core = core
        self._holder = _Holder.USER
        self._is_whole = True
        wrap_method(core, "pause_scheduler", self._on_pause)
        wrap_method(core, "resume_scheduler", self._on_resume)

    @property
    def has_weights(self) -> bool:
        return "weights" not in self._core.model_executor.sleeping_tags

    def check(self) -> None:
        """Raises if no update can begin now."""
        if self.is_busy:
            raise FailedPreconditionError("another update waits for requests to end; try after it")
        self._check_engine()

    def check_awake(self) -> None:
        if not self.has_weights:
            raise FailedPreconditionError(
                'the engine is asleep, so its weights have no memory; wake_up(tags=["weights"]) '
                "first"
            )

    def around(self, request: Request, change: Callable[[], Any]) -> Any:
        """Runs `change` in a pause, and returns its result or a future. A user's pause stays."""
        self.check()
        core, mode = self._core, _PAUSE_MODES[request.in_flight]
        has_loop = hasattr(core, "input_queue")
        if not core.is_scheduler_paused():
            if mode == "wait" and not has_loop:
                if core.scheduler.running:
                    raise FailedPreconditionError(
                        "an engine in its caller's process cannot wait for its requests to "
                        "finish; update between calls of generate"
                    )
                mode = "keep"
            core.pause_scheduler(mode=mode, clear_cache=False)
            self._holder = _Holder.RDMAD
        if not (has_loop and core.has_work()):
            return self._make(request, change)
        # The scheduler is paused, but requests have not stopped yet.
        self.is_busy = True
        done: Future[Any] = Future()
        core._idle_state_callbacks.append(lambda _: self._make_later(request, change, done))
        return done

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Defers any resume during the block. Then resumes our pause, if the weights are whole."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False
            is_awake = not self._core.model_executor.is_sleeping
            if self._holder is _Holder.RDMAD and self._is_whole and is_awake:
                self._core.resume_scheduler()

    def note_wholeness(self, *, is_whole: bool) -> None:
        """Keeps the engine paused unless its weights are whole. Call in `holding` (WHOLE)."""
        self._is_whole = is_whole
        if not is_whole and not self._core.is_scheduler_paused():
            self._core.pause_scheduler(mode="keep", clear_cache=False)
            self._holder = _Holder.RDMAD

    def _check_engine(self) -> None:
        self.check_awake()
        # Only engines that share experts have a dp_group, and each is updated by its own call.
        if getattr(self._core, "dp_group", None) and not self._core.is_scheduler_paused():
            raise FailedPreconditionError(
                "data-parallel engines share their experts, so a step could mix two versions; "
                "pause them all around the update"
            )

    def _make_later(self, request: Request, change: Callable[[], Any], done: Future[Any]) -> None:
        self.is_busy = False
        try:
            done.set_result(self._make(request, change))
        except Exception as error:
            done.set_exception(error)
        # The core is about to wait for input, and would not see the requests that have resumed.
        self._core.input_queue.put((EngineCoreRequestType.WAKEUP, None))

    def _make(self, request: Request, change: Callable[[], Any]) -> Any:
        with self.holding():
            self._check_engine()  # It may have gone to sleep while requests finished.
            if not request.keep_caches:  # First, so that a failure here leaves the old weights.
                self._clear_caches()
            return change()

    def _clear_caches(self) -> None:
        """Clears the caches. Running requests are then recomputed from their tokens so far."""
        if not self._core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise FailedPreconditionError(
                "the KV connector cannot drop what the old weights computed; try again when it is "
                "idle, or set keep_caches to serve from that"
            )
        self._core.reset_encoder_cache()

    def _on_pause(self, pause: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._holder = _Holder.USER
        return pause(*args, **kwargs)

    def _on_resume(self, resume: Callable[[], None]) -> None:
        if self._is_whole and not self.is_busy:
            self._holder = _Holder.USER
            resume()
            return
        self._holder = _Holder.RDMAD
        if not self.is_busy:
            raise FailedPreconditionError(
                "an update has left the weights partly written; the engine resumes by itself once "
                "another has succeeded"
            )
