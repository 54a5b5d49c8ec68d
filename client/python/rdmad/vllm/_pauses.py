"""Holds an engine still while its weights change, and clears what they make stale (CURRENT)."""

import enum
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rdmad._errors import FailedPreconditionError
from rdmad._serving.request import Request
from rdmad.vllm import _calls
from rdmad.vllm._wrapping import wrap_method

_PAUSE_MODES = {"continue": "keep", "finish": "wait", "abort": "abort"}


class _Holder(enum.Enum):
    """Who is to end a pause."""

    USER = enum.auto()  # Also while there is none.
    RDMAD = enum.auto()


class Pauses:
    """It runs on the thread of the engine's core, between steps.

    Attributes:
        is_waiting: An update waits for requests to stop.
    """

    def __init__(self, core: Any) -> None:
        self.is_waiting = False
        self._core = core
        self._holder = _Holder.USER
        self._is_whole = True
        wrap_method(core, "pause_scheduler", self._on_pause)
        wrap_method(core, "resume_scheduler", self._on_resume)

    @property
    def has_weights(self) -> bool:
        return "weights" not in self._core.model_executor.sleeping_tags

    def check(self) -> None:
        """Raises if no update can be made now."""
        if not self.has_weights:
            raise FailedPreconditionError(
                'the engine is asleep, so its weights have no memory; wake_up(tags=["weights"]) '
                "first"
            )
        # Only engines that share experts have such a group, and each is updated by its own call.
        if getattr(self._core, "dp_group", None) and not self._core.is_scheduler_paused():
            raise FailedPreconditionError(
                "data-parallel engines share their experts, so a step could mix two versions; "
                "pause them all around the update"
            )

    def around(self, request: Request, change: Callable[[], Any]) -> Any:
        """Returns what `change` does, or a future of that. A pause of the user's stays."""
        self.check()
        if self._core.is_scheduler_paused():
            return self._make(request, change)
        mode = _PAUSE_MODES[request.in_flight]
        if mode == "wait" and not hasattr(self._core, "input_queue"):
            if self._core.scheduler.running:
                raise FailedPreconditionError(
                    "an engine in its caller's process cannot wait for its requests to finish; "
                    "update between calls of generate"
                )
            mode = "keep"
        paused = self._core.pause_scheduler(mode=mode, clear_cache=False)
        self._holder = _Holder.RDMAD
        if paused is None:
            return self._make(request, change)
        self.is_waiting = True
        done: Future[Any] = Future()
        paused.add_done_callback(functools.partial(self._make_later, request, change, done))
        return done

    def settle(self) -> None:
        """After the weights may have changed: the engine runs only if they are whole (WHOLE)."""
        core = self._core
        self._is_whole = all(_calls.on_workers(core.model_executor, _calls.is_whole))
        if not self._is_whole and not core.is_scheduler_paused():
            core.pause_scheduler(mode="keep", clear_cache=False)
            self._holder = _Holder.RDMAD
        self._release()

    def trust(self) -> None:
        """vLLM has reloaded the weights by itself."""
        self._is_whole = True
        self._release()

    def _release(self) -> None:
        is_awake = not self._core.model_executor.is_sleeping
        if self._holder is _Holder.RDMAD and self._is_whole and is_awake:
            self._core.resume_scheduler()

    def _make_later(
        self, request: Request, change: Callable[[], Any], done: Future[Any], _: Future[Any]
    ) -> None:
        self.is_waiting = False
        try:
            done.set_result(self._make(request, change))
        except Exception as error:
            done.set_exception(error)

    def _make(self, request: Request, change: Callable[[], Any]) -> Any:
        try:
            self.check()  # It may have gone to sleep while requests finished.
            if not request.keep_caches:  # First, so that a failure here leaves the old weights.
                self._clear_caches()
            return change()
        finally:
            self.settle()

    def _clear_caches(self) -> None:
        """Requests that have begun are computed again, from their tokens so far."""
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
        if not self._is_whole:
            self._holder = _Holder.RDMAD
            raise FailedPreconditionError(
                "an update has left the weights partly written; the engine resumes by itself once "
                "another has succeeded"
            )
        self._holder = _Holder.USER
        resume()
