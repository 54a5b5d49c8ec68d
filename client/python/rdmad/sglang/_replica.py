"""One rank's part in keeping a server on the right weights.

SGLang's ranks stay in step by handling the same messages before the same step. So the first rank
decides what comes next, and adds a `_Step` to the messages. An idle replica runs no collective.
"""

import collections
import enum
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import LoRAUpdateOutput, UnloadLoRAAdapterReqInput

from rdmad._errors import DeadlineExceededError, FailedPreconditionError
from rdmad._serving.follower import State
from rdmad._serving.ranks import agree
from rdmad._serving.request import name_version
from rdmad.sglang import _loader, _orders
from rdmad.sglang._assembly import make_follower, make_updater
from rdmad.sglang._gate import Gate, Outcome, Sessions
from rdmad.sglang._jobs import AdapterLoad, Following, Job, Update
from rdmad.sglang._labels import Labeller
from rdmad.sglang._model import ServingModel
from rdmad.sglang._scheduler import Scheduler

_log = logging.getLogger("rdmad")
_POLL_SECONDS = 0.02
_RETRY_SECONDS = 5.0


class _Step(enum.Enum):
    OBEY = enum.auto()  # Start on the oldest order.
    FOLLOW = enum.auto()  # Start on the version that the follower has heard of.
    POLL = enum.auto()
    DRAIN = enum.auto()  # Hold new requests back.
    SWITCH = enum.auto()  # Switch, if the requests in flight allow it.
    GIVE_UP = enum.auto()
    END = enum.auto()  # Let new requests in.


class _Phase(enum.Enum):
    IDLE = enum.auto()
    STAGING = enum.auto()
    STAGED = enum.auto()
    DRAINING = enum.auto()
    OVER = enum.auto()  # The job has finished here, though perhaps not yet on later stages.


class Replica:
    """All ranks create this together, once the scheduler has its models."""

    def __init__(self, inner: Any) -> None:
        self._scheduler = scheduler = Scheduler(inner)
        (target, *drafts), _loader.loaded[:] = _loader.loaded, []
        self._groups = _loader.list_groups()
        self._updater = make_updater(scheduler, self._groups[:1], target, drafts)
        self._runner, self._follower = target.runner, None
        self._refusal = ""  # If not empty, why updates of the target are refused.
        if target.options is not None and target.options.follow:
            self._follower = make_follower(scheduler, self._updater, target.options)
            self._refusal = f"this server follows model {target.options.model!r}, so push to that"
        self._gate, self._labeller = Gate(), Labeller(scheduler)
        self._sessions = Sessions(scheduler, self._note_other_update, self._refusal)
        self._orders: collections.deque[Any] = collections.deque()
        self._phase = _Phase.IDLE
        self._job: Job | None = None
        self._order: Any = None  # The message that started the job, until it is answered.
        self._next_poll = self._deadline = 0.0
        self._countdown: int | None = None  # Scheduler steps until the stages switch together.
        self._is_draining = self._has_retracted = False
        self._has_slept = self._has_lost_weights = self._has_broken_off = False
        if scheduler.is_leader:
            scheduler.tap(self._lead)
        if served := self._updater.serving:
            self._labeller.note_switch(str(served.version))

    @property
    def is_busy(self) -> bool:
        return self._phase is not _Phase.IDLE or bool(self._orders)

    def receive(self, messages: list[Any], process: Callable[[list[Any]], None]) -> None:
        """Called before each step. `process` is the scheduler's own handling of messages."""
        self._count_down()
        admitted: list[Any] = []
        for message in messages:
            if isinstance(message, _Step):
                process(admitted)
                admitted = []
                self._notice_sleep()
                self._take(message)
            elif _orders.is_order(message):
                self._orders.append(message)
                self._sessions.note_order()
            elif self._is_spare_unload(message):
                self._scheduler.answer(message, LoRAUpdateOutput(success=True))
            elif self._labeller.admits(message) and self._sessions.admits(message):
                admitted += self._gate.admit(
                    message, is_draining=self._is_draining, is_unfit=self._is_unfit
                )
            admitted += self._release()
        process(admitted)
        self._notice_sleep()
        if held := self._release():  # Another route may just have made the model whole.
            process(held)

    def _is_spare_unload(self, message: Any) -> bool:
        """Whether this unloads an adapter that we never loaded, which crashes SGLang before 1.0."""
        is_unload = isinstance(message, UnloadLoRAAdapterReqInput)
        return is_unload and message.lora_id not in self._runner.lora_manager.lora_refs

    def _release(self) -> list[Any]:
        return [] if self._is_draining or self._is_unfit else self._gate.release()

    @property
    def _is_unfit(self) -> bool:
        """Whether the model must not run (WHOLE, CURRENT)."""
        if self._follower is None:  # After a sleep, the trainer reloads it, perhaps not by rdmad.
            return self._has_broken_off
        return self._has_slept or not self._updater.is_whole

    def _notice_sleep(self) -> None:
        scheduler = self._scheduler
        if scheduler.is_asleep:
            self._has_slept = True
            if scheduler.sleep_loses_weights and not self._has_lost_weights:
                self._has_lost_weights = True
                self._updater.discard()
                if self._follower is None:  # It may generate with whatever weights it wakes with.
                    self._labeller.note_other_update(None)
        elif self._has_lost_weights:
            self._has_lost_weights = False
            for model in (self._updater.engine, self._updater.engine.draft):
                if isinstance(model, ServingModel):
                    model.revive()

    def _note_other_update(self, message: Any, outcome: Outcome) -> None:
        has_failed = outcome is Outcome.FAILED
        self._labeller.note_other_update(
            None if has_failed else getattr(message, "weight_version", None)
        )
        is_mended = outcome is Outcome.WHOLE or not (has_failed or self._has_broken_off)
        if is_mended or self._updater.is_whole:
            self._has_broken_off = False
            self._updater.forget()  # It must not report, or restore, its last rdmad version.

    def _lead(self) -> list[_Step]:
        """Decides the next step. Only the first rank runs this."""
        phase, scheduler, now = self._phase, self._scheduler, time.monotonic()
        if phase is _Phase.IDLE:
            if self._orders:
                return [_Step.OBEY]
            if self._follower is None or scheduler.is_asleep or now < self._next_poll:
                return []
            return [_Step.FOLLOW] if self._has_slept or self._follower.has_news() else []
        if self._countdown is not None:
            return []
        if phase is _Phase.OVER:
            return [_Step.END]
        if self._order is not None and now >= self._deadline:
            return [_Step.GIVE_UP]
        if phase is _Phase.STAGING:
            return [_Step.POLL] if now >= self._next_poll else []
        if phase is _Phase.STAGED:
            return [_Step.DRAIN]
        # Stages can wait for each other only when no batch is in the pipeline.
        may_confer = scheduler.stages == 1 or scheduler.is_idle(ignore_waiting=scheduler.is_paused)
        return [_Step.SWITCH] if may_confer else []

    def _take(self, step: _Step) -> None:
        if step in (_Step.OBEY, _Step.FOLLOW):
            self._phase = _Phase.STAGING
            self._order = self._orders.popleft() if step is _Step.OBEY else None
            self._attempt(self._begin)
        elif step is _Step.POLL and self._job is not None:
            self._attempt(self._poll)
        elif step is _Step.DRAIN:
            self._drain()
        elif step is _Step.SWITCH:
            # Each stage gets a message one step after the stage before, so count down to the last.
            self._countdown = self._scheduler.stages - self._scheduler.stage
            self._count_down()
        elif step is _Step.GIVE_UP:
            self._attempt(self._give_up)
        elif step is _Step.END:
            if self._job is not None:
                self._job.end()
            if isinstance(self._job, Following) and not self._scheduler.is_asleep:
                if self._has_slept:
                    # If the newest has failed, the last version beats none.
                    self._updater.restore()
                self._has_slept = False
            self._phase, self._job, self._order = _Phase.IDLE, None, None
            self._is_draining = self._has_retracted = False

    def _count_down(self) -> None:
        if self._countdown is not None:
            self._countdown = self._countdown - 1 or None
            if self._countdown is None:
                self._switch()

    def _attempt(self, action: Callable[[], None]) -> None:
        """Runs `action`. A later stage's failure is reported again when the stages switch."""
        try:
            action()
        except Exception as error:
            self._finish(error)

    def _begin(self) -> None:
        if self._order is None:
            assert self._follower is not None
            self._job = Following(self._follower)
        else:
            self._job = self._make_job(*_orders.unpack(self._order))
        self._next_poll = time.monotonic() + _RETRY_SECONDS
        if self._job.writes_weights:  # Check each time: a cache store can be attached later.
            self._scheduler.refuse_stale_caches(self._job.request)
        timeout = self._job.request.timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._poll()

    def _make_job(self, order: _orders.Order, lora_id: str | None) -> Job:
        if lora_id is not None:
            return AdapterLoad(self._updater, self._runner.lora_manager, order, lora_id)
        if self._refusal and not order.draft:
            raise FailedPreconditionError(self._refusal)
        return Update(self._updater, order)

    def _poll(self) -> None:
        assert self._job is not None
        self._next_poll = time.monotonic() + _POLL_SECONDS
        state = self._job.advance()
        if state is State.READY:
            self._phase = _Phase.STAGED
        elif state is State.CURRENT:
            has_waited = getattr(self._job.request, "wait", False)
            self._finish(
                "Staged" if has_waited else "Staging has begun, if the version has been pushed"
            )

    def _drain(self) -> None:
        assert self._job is not None
        self._phase, self._is_draining = _Phase.DRAINING, True
        if self._job.writes_weights and self._job.request.in_flight == "abort":
            self._scheduler.abort()

    def _give_up(self) -> None:
        assert self._job is not None
        request = self._job.request
        which = "the newest version" if request.version is None else f"version {request.version}"
        cause = "has not arrived; see that the trainer has pushed it"
        if self._phase is not _Phase.STAGING:
            cause = "is staged, but requests are in flight; let them run, or set in_flight"
        raise DeadlineExceededError(
            f"after {request.timeout:g} s, {which} of model {request.model!r} {cause}"
        )

    def _switch(self) -> None:
        job, engine = self._job, self._updater.engine
        assert job is not None
        if not self._come_to_rest(job):
            return
        was_whole, stage_groups = self._updater.is_whole, engine.groups
        engine.groups = tuple(self._groups)
        self._scheduler.wait_for_device()
        outcome: int | Exception | None
        try:
            outcome = job.switch()
        except Exception as error:
            outcome = error
        finally:
            engine.groups = stage_groups
        if self._updater.is_whole:
            self._has_broken_off = False
        elif job.writes_weights:
            self._has_broken_off = True
            if was_whole:
                self._scheduler.drop_requests()
        if not isinstance(outcome, int):
            self._finish(outcome)
            return
        if job.writes_weights and not job.request.draft:
            if not job.request.keep_caches:
                self._scheduler.clear_caches()
            label = self._order and self._order.weight_version
            self._labeller.note_switch(label or str(outcome))
        self._finish(f"Loaded {name_version(job.request.model, outcome)}")

    def _come_to_rest(self, job: Job) -> bool:
        """Returns, on all ranks alike, whether the requests in flight allow the switch now."""
        scheduler, request = self._scheduler, job.request

        def everywhere(condition: bool) -> bool:
            return all(agree(self._groups, lambda: condition))

        if scheduler.stages > 1:
            return everywhere(scheduler.is_idle(ignore_waiting=scheduler.is_paused))
        if not job.writes_weights:
            return True
        if request.in_flight != "continue" and not self._is_unfit:
            return everywhere(scheduler.is_idle(ignore_waiting=False))
        if request.keep_caches or request.draft:  # A stale draft is safe: the target checks it.
            return True
        # Retract only once. If that is not enough, the requests run to their end.
        if not self._has_retracted and everywhere(scheduler.can_retract):
            self._has_retracted = True
            scheduler.retract()
        return everywhere(scheduler.is_idle(ignore_waiting=True))

    def _finish(self, outcome: str | Exception | None) -> None:
        self._phase = _Phase.OVER
        is_failure = isinstance(outcome, Exception)
        if is_failure:
            _log.error("The update has failed: %s", outcome)
        if self._order is not None:
            self._scheduler.answer_update(self._order, success=not is_failure, message=str(outcome))
