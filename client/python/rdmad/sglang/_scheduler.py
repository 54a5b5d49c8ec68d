"""The parts of SGLang's scheduler that rdmad uses, which differ between its releases."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.managers import io_struct

from rdmad._errors import FailedPreconditionError
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request

_OUTSIDE_CACHES = ("enable_hicache_storage", "enable_unified_cache_external_linker")


class _Tap:
    """Adds messages through SGLang's input blocker, before the first rank broadcasts them."""

    def __init__(self, inner: Any, add: Callable[[], list[Any]]) -> None:
        self._inner, self._add = inner, add

    def handle(self, messages: list[Any] | None) -> list[Any] | None:
        messages = self._inner.handle(messages) if self._inner else messages
        return None if messages is None else [*messages, *self._add()]


class Scheduler:
    """One rank's scheduler.

    Attributes:
        sessions: Has the methods that begin and end an update. None in releases without them.
    """

    def __init__(self, inner: Any) -> None:
        self._inner, self.args = inner, inner.server_args
        self.sessions: Any = getattr(inner, "weight_updater", None)
        self.stage, self.stages = inner.pp_group.rank_in_group, inner.pp_group.world_size
        self.is_leader = self.stage == 0 and inner.tp_group.rank_in_group == 0

    @property
    def replica_index(self) -> int | None:
        """This replica's index among the server's data-parallel replicas, or None."""
        if self.sessions is None:
            return None if self.args.enable_dp_attention else self._inner.dp_rank
        parallel = _runtime().get_parallel()
        return None if parallel.attn_dp_enabled else parallel.dp_rank

    @property
    def weight_version(self) -> str:
        if self.sessions is None:
            return str(self.args.weight_version)
        return str(_runtime().get_serving().weight_version)

    @property
    def is_asleep(self) -> bool:
        return "weights" in (self.sessions or self._inner).offload_tags

    @property
    def sleep_loses_weights(self) -> bool:
        return self._inner.memory_saver_adapter.enabled and not self.args.enable_weights_cpu_backup

    @property
    def is_paused(self) -> bool:
        state = getattr(self._inner, "pause_state", None)
        return bool(state.paused if state else self._inner._engine_paused)

    @property
    def can_retract(self) -> bool:
        """False if retracting would lose a half-prefilled prompt, or another server's KV."""
        return self._inner.chunked_req is None and self.args.disaggregation_mode == "null"

    def refuse_update(self, runner: Any) -> None:
        """Raises if the runner's weights must not be written now."""
        if torch.version.hip or runner.device == "npu":
            raise FailedPreconditionError(
                "on ROCm and on NPUs, SGLang's kernels keep copies of weights that an update would "
                "leave stale; restart the server on the new version instead"
            )
        if self.is_asleep:
            raise FailedPreconditionError(
                "the server has released its weights' memory; call resume_memory_occupation first"
            )
        if self.sessions is None:
            return
        if self.sessions._session is not None:
            raise FailedPreconditionError(
                "another update's session is open; call end_weight_update first"
            )
        if why := runner.weight_updater.load_rejection("an update from rdmad"):
            raise FailedPreconditionError(why)

    def refuse_stale_caches(self, request: Request) -> None:
        """Refuses an external KV store. Clearing it is not enough: other servers may share it."""
        has_store = any(getattr(self._inner, flag, False) for flag in _OUTSIDE_CACHES)
        if (has_store or self.args.enable_lmcache) and not (request.keep_caches or request.draft):
            raise FailedPreconditionError(
                "this server keeps prefixes in an outside store, which would go on serving the "
                "old version's; start it without that store, or set keep_caches to accept them"
            )

    def tap(self, add: Callable[[], list[Any]]) -> None:
        """Calls `add` before each step, for messages that every rank gets at that step."""
        receiver = getattr(self._inner, "request_receiver", self._inner)
        object.__setattr__(receiver, "input_blocker", _Tap(receiver.input_blocker, add))

    def watch(self, note: Callable[[Any, Any], None]) -> None:
        """Calls `note` with each message that the scheduler has handled, and its reply."""
        dispatch = self._inner._request_dispatcher

        def dispatch_and_note(message: Any) -> Any:
            note(message, reply := dispatch(message))
            return reply

        self._inner._request_dispatcher = dispatch_and_note

    def watch_outputs(self, note: Callable[[Any], None]) -> None:
        """Calls `note` with each batch of outputs, before it is sent."""
        sender = getattr(self._inner, "ipc_channels", self._inner).send_to_detokenizer
        send = sender.send_output

        def note_and_send(output: Any, *rest: Any) -> None:
            note(output)
            send(output, *rest)

        sender.send_output = note_and_send

    def after_last_step(self, action: Callable[[], None]) -> None:
        """Calls `action` once the last step's tokens are handled, which may be a step later."""
        inner = self._inner
        if not (getattr(inner, "inflight_steps", None) or getattr(inner, "result_queue", None)):
            action()
            return
        process = inner.process_batch_result

        def process_and_act(*args: Any) -> None:
            inner.process_batch_result = process
            process(*args)
            action()

        inner.process_batch_result = process_and_act

    def all_agree(self, condition: bool) -> bool:
        """Whether `condition` holds on all ranks of this stage."""
        return all(agree([self._inner.tp_group.cpu_group], lambda: condition))

    def is_idle(self, *, ignore_waiting: bool) -> bool:
        with self._hiding_waiting(ignore_waiting):
            return bool(self._inner.is_fully_idle())

    def retract(self) -> None:
        """Requeues the running requests with their tokens, and frees their KV."""
        was_paused = self.is_paused
        self._inner.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
        if not was_paused:
            go_on = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
            self._inner.continue_generation(go_on)

    def abort(self) -> None:
        self._inner.abort_request(io_struct.AbortReq(abort_all=True))

    def drop_requests(self) -> None:
        """Aborts all requests, without the extra step that a running request would get."""
        if self.stages == 1 and self.can_retract:
            self.retract()
        self.abort()

    def wait_for_device(self) -> None:
        """Waits for the last forward pass, which may still be reading the weights."""
        torch.get_device_module(self._inner.device).synchronize()

    def clear_caches(self) -> None:
        """Clears the prefix and encoder caches. No request may be running."""
        with self._hiding_waiting(True):
            if not self._inner.flush_cache(empty_cache=False):
                raise FailedPreconditionError("SGLang has kept the last version's cached prefixes")
        # Releases before 1.0 do not flush the vision encoder's cache.
        images = importlib.import_module("sglang.srt.managers.mm_utils")
        if (cache := getattr(images, "embedding_cache", None)) is not None:
            cache.clear()

    def set_weight_version(self, label: str) -> None:
        if self.sessions is None:
            self.args.weight_version = label
        else:
            self._inner.record_weight_version_change(label)

    def answer_update(self, update: Any, *, success: bool, message: str) -> None:
        reply = io_struct.UpdateWeightsFromTensorReqOutput(success=success, message=message)
        self.answer(update, reply)

    def answer(self, message: Any, reply: Any) -> None:
        if self.stage == 0:
            send = getattr(self._inner, "send_control_output", None)
            (send or self._inner.send_to_tokenizer.send_output)(reply, message)

    @contextlib.contextmanager
    def _hiding_waiting(self, is_hidden: bool) -> Iterator[None]:
        """Hides the waiting requests, which hold no KV unless another server has sent it."""
        waiting = self._inner.waiting_queue
        if is_hidden and self.args.disaggregation_mode == "null":
            self._inner.waiting_queue = []
        try:
            yield
        finally:
            self._inner.waiting_queue = waiting


def _runtime() -> Any:
    """Imports it lazily, because releases before 1.0 lack the module."""
    return importlib.import_module("sglang.srt.runtime_context")
