"""Decides which of the messages for SGLang's scheduler may be delivered now."""

import enum
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.managers import io_struct

from rdmad.sglang import LOAD_FORMAT
from rdmad.sglang._scheduler import Scheduler

_log = logging.getLogger("rdmad")
_WORK = (
    io_struct.TokenizedGenerateReqInput,
    io_struct.TokenizedEmbeddingReqInput,
    io_struct.BatchTokenizedGenerateReqInput,
    io_struct.BatchTokenizedEmbeddingReqInput,
)
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
_PAUSES = (io_struct.PauseGenerationReqInput, io_struct.ContinueGenerationReqInput)
# Listed by name, since not every release has these classes.
_WHOLE_UPDATES = {"UpdateWeightFromDiskReqInput", "UpdateWeightsFromIPCReqInput"}
_OTHER_UPDATES = {
    *_WHOLE_UPDATES,
    "UpdateWeightsFromDistributedReqInput",
    "UpdateWeightsFromTensorReqInput",
    "PluginWeightUpdateReqInput",
}


class Outcome(enum.Enum):
    """The outcome of one of SGLang's own updates."""

    FAILED = enum.auto()  # It may still have written some weights.
    PART = enum.auto()
    WHOLE = enum.auto()


class Gate:
    """Holds requests back while a replica switches. Every rank holds the same ones."""

    def __init__(self) -> None:
        self._held: list[Any] = []

    def admit(self, message: Any, *, is_draining: bool, is_unfit: bool) -> list[Any]:
        """Returns the messages that the scheduler should get now in place of `message`.

        Args:
            is_unfit: The model must not run, so even a message that ends a pause is held.
        """
        if isinstance(message, io_struct.AbortReq):
            return [*self._take_aborted(message), message]
        if isinstance(message, _WORK):
            is_held = is_draining or is_unfit
        else:
            is_held = is_unfit and isinstance(message, _PAUSES)
        if is_held:
            self._held.append(message)
        return [] if is_held else [message]

    def release(self) -> list[Any]:
        held, self._held = self._held, []
        return held

    def _take_aborted(self, abort: Any) -> list[Any]:
        """Releases the held requests that `abort` names, for the scheduler to abort at once."""
        aborted: list[Any] = []
        for message in self.release():
            if not isinstance(message, _WORK):
                self._held.append(message)
                continue
            for request in getattr(message, "batch", [message]):
                is_named = abort.abort_all or request.rid.startswith(abort.rid)
                (aborted if is_named else self._held).append(request)
        for request in aborted:
            for key in _GRAMMARS:  # A request that waits for its grammar would be given a step.
                setattr(request.sampling_params, key, None)
        return aborted


class Sessions:
    """Opens SGLang's update session only once an update that is not rdmad's needs it.

    Beginning a session unpacks weights, and ending it packs them. With no load in between, as when
    rdmad only stages or refuses, the weights would be packed twice.

    Args:
        on_other_update: Called when another route may have written the target's weights.
        refusal: If not empty, other routes may not write the target's weights, for this reason.
    """

    def __init__(
        self, scheduler: Scheduler, on_other_update: Callable[[Any, Outcome], None], refusal: str
    ) -> None:
        self._scheduler, self._on_other_update, self._refusal = scheduler, on_other_update, refusal
        self._beginning: Any = None
        self._has_order = self._has_loaded = False
        scheduler.watch(self._note_reply)

    def note_order(self) -> None:
        self._has_order = True

    def admits(self, message: Any) -> bool:
        kind, real = type(message).__name__, self._scheduler.sessions
        if kind in _OTHER_UPDATES and getattr(message, "load_format", None) == LOAD_FORMAT:
            advice = "this front end loads no plug-in; use SGLang's Python server, or follow"
            self._scheduler.answer_update(message, success=False, message=advice)
            return False
        if self._refusal and _writes_target(message):
            self._answer(
                message, getattr(io_struct, kind.replace("Input", "Output")), self._refusal
            )
            return False
        if kind in _OTHER_UPDATES:
            beginning, self._beginning = self._beginning, None
            if beginning and not (reply := real.begin_weight_update(beginning)).success:
                _log.error("SGLang refuses to begin the update: %s", reply.message)
        elif kind == "BeginWeightUpdateReqInput" and real._session is None:
            problem = self._beginning and "a session is open; call end_weight_update first"
            if not problem:
                self._beginning, self._has_order = message, False
            self._answer(message, io_struct.BeginWeightUpdateReqOutput, problem)
            return False
        elif kind == "EndWeightUpdateReqInput" and self._beginning:
            self._beginning = None
            problem = (
                "nothing was loaded in this session, so it has not converted the weights; with "
                "rdmad's plug-in on, weights cannot be written from outside the server"
            )
            reply = io_struct.EndWeightUpdateReqOutput
            self._answer(message, reply, None if self._has_order else problem)
            return False
        return True

    def _note_reply(self, message: Any, reply: Any) -> None:
        kind = type(message).__name__
        if _writes_target(message):
            if not self._scheduler.all_agree(reply.success):
                self._on_other_update(message, Outcome.FAILED)
                return
            self._has_loaded = kind not in _WHOLE_UPDATES
            self._on_other_update(message, Outcome.PART if self._has_loaded else Outcome.WHOLE)
        elif kind == "EndWeightUpdateReqInput":
            if self._scheduler.all_agree(reply.success) and self._has_loaded:
                self._on_other_update(message, Outcome.WHOLE)
            self._has_loaded = False

    def _answer(self, message: Any, kind: Any, problem: str | None) -> None:
        self._scheduler.answer(message, kind(success=not problem, message=problem or "Success"))


def _writes_target(message: Any) -> bool:
    is_update = type(message).__name__ in _OTHER_UPDATES
    return is_update and getattr(message, "selector", None) != "draft"
