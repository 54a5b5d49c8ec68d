"""Labels each answer with the `weight_version` of the weights that made it (CURRENT).

SGLang's front end keeps one label, and puts it on outputs as they leave. Release 0.5.12 does that
for all outputs, and 1.0.1 for embeddings and streamed chunks. By then the scheduler may have
switched versions, and each data-parallel replica switches on its own. So each scheduler stamps its
outputs, and the front end reads the stamps.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.managers import io_struct

from rdmad.sglang._scheduler import Scheduler

_UNKNOWN = "default"  # SGLang's own default label.
_LISTEN = "rdmad.listen"  # A special label, by which a front end asks for stamps.
_STAMP = "rdmad.weight_version="
_shown: contextvars.ContextVar[str | None] = contextvars.ContextVar("shown", default=None)
# Before SGLang 1.0, a field needs no wrapping.
_wrap = getattr(io_struct, "wrap_as_pickle", lambda value: value)
_unwrap = getattr(io_struct, "unwrap_from_pickle", lambda value: value)


class Labeller:
    """The scheduler's side. It sends nothing to a front end that has not asked for stamps."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._label: str = scheduler.weight_version
        self._is_from_rdmad = False
        self._listeners: list[Any] = []
        scheduler.watch_outputs(self._stamp)

    def admits(self, message: Any) -> bool:
        """Returns whether SGLang's scheduler should get the message too."""
        if not isinstance(message, io_struct.UpdateWeightVersionReqInput):
            return True
        if message.new_version == _LISTEN:
            self._listeners.append(message)
            self._tell([message])
            return False
        self._set(message.new_version, is_from_rdmad=False)
        return self._scheduler.sessions is not None

    def note_switch(self, label: str) -> None:
        self._set(label, is_from_rdmad=True)

    def note_other_update(self, label: str | None) -> None:
        """Relabels after another route's update. SGLang would keep rdmad's stale label."""
        if label is not None or self._is_from_rdmad:
            self._set(_UNKNOWN if label is None else label, is_from_rdmad=False)

    def _set(self, label: str, *, is_from_rdmad: bool) -> None:
        self._label, self._is_from_rdmad = label, is_from_rdmad
        self._scheduler.after_last_step(lambda: self._scheduler.set_weight_version(self._label))
        self._tell(self._listeners)

    def _tell(self, listeners: list[Any]) -> None:
        for listener in listeners:
            news = io_struct.UpdateWeightVersionReqInput(new_version=self._label)
            self._scheduler.answer(listener, news)

    def _stamp(self, output: Any) -> None:
        """Puts the label in a key, since 0.5.12 mangles values when it splits a batch."""
        if not self._listeners:
            return
        stamp = _STAMP + self._scheduler.weight_version
        if isinstance(output, io_struct.BatchEmbeddingOutput):
            output.finished_reasons = [{**each, stamp: ""} for each in output.finished_reasons]
        elif isinstance(output, io_struct.BatchTokenIDOutput):
            columns = _unwrap(output.customized_info) or {}
            output.customized_info = _wrap({**columns, stamp: [""] * len(output.rids)})


class LabelReader:
    """The front end's side. It wraps methods of SGLang's `TokenizerManager`."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._start, manager.auto_create_handle_loop = manager.auto_create_handle_loop, self.listen
        self._handle_output = manager._handle_batch_output
        manager._handle_batch_output = self._read_output
        handlers = manager._result_dispatcher._mapping
        handlers[io_struct.UpdateWeightVersionReqInput] = self._note_news
        self._handle_abort = handlers[io_struct.AbortReq]
        handlers[io_struct.AbortReq] = self._read_abort
        self._config_value: Callable[[str], Any] | None = getattr(manager, "config_value", None)
        if usual := self._config_value:
            manager.config_value = lambda key: (
                (key == "weight_version" and _shown.get()) or usual(key)
            )

    def listen(self) -> None:
        """Asks for stamps. Call it on the event loop, as SGLang does before any request."""
        is_first = self._manager.event_loop is None
        self._start()
        if is_first:
            self.send(io_struct.UpdateWeightVersionReqInput(new_version=_LISTEN))

    def send(self, message: Any) -> None:
        send = getattr(self._manager, "_dispatch_to_scheduler", None)
        (send or self._manager.send_to_scheduler.send_pyobj)(message)

    def _note_news(self, news: Any) -> None:
        self._manager._update_weight_version_if_provided(news.new_version)
        if hasattr(self._manager.mm_processor, "clear_preprocess_cache"):
            self._manager.mm_processor.clear_preprocess_cache()

    async def _read_output(self, output: Any) -> None:
        label = _take_stamp(output)
        for rid in output.rids:
            if (state := self._manager.rid_to_state.get(rid)) is not None:
                state.rdmad_label = label
        with self._showing(label):
            await self._handle_output(output)

    def _read_abort(self, abort: Any) -> None:
        """Labels the answer to an aborted request with the version that made its earlier tokens."""
        state = self._manager.rid_to_state.get(abort.rid)
        with self._showing(getattr(state, "rdmad_label", None)):
            self._handle_abort(abort)

    @contextlib.contextmanager
    def _showing(self, label: str | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._config_value is not None:
                stack.callback(_shown.reset, _shown.set(label))
            elif label is not None:
                args = self._manager.server_args
                stack.callback(setattr, args, "weight_version", args.weight_version)
                args.weight_version = label
            yield


def _take_stamp(output: Any) -> str | None:
    if isinstance(output, io_struct.BatchEmbeddingOutput):
        labels = [_pop_stamp(reason) for reason in output.finished_reasons]
        return labels[0] if labels else None
    columns = _unwrap(output.customized_info) or {}
    label = _pop_stamp(columns)
    output.customized_info = _wrap(columns) if columns else None
    return label


def _pop_stamp(fields: dict[str, Any]) -> str | None:
    stamp = next((key for key in fields if key.startswith(_STAMP)), None)
    if stamp is None:
        return None
    del fields[stamp]
    return stamp.removeprefix(_STAMP)
