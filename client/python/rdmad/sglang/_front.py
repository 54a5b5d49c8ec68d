"""The routes by which updates come in. This runs in the process of SGLang's tokenizer.

SGLang's own routes take a lock that waits for every request to end. These routes do not: the
schedulers stage while they generate, and then deal with the requests in flight.
"""

import asyncio
import functools
import logging
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from rdmad._errors import AbortedError, Error, FailedPreconditionError, InvalidArgumentError
from rdmad._serving.request import parse
from rdmad.sglang import _NAME, LOAD_FORMAT, _http, _is_enabled, _orders, _read_request
from rdmad.sglang._labels import LabelReader
from rdmad.sglang._orders import Order

_log = logging.getLogger("rdmad")
_FROM_MEMORY = "__tensor__"  # SGLang's path for an adapter that was loaded from tensors.


def start_tokenizer(init: Callable[..., None], manager: Any, *args: Any, **options: Any) -> None:
    init(manager, *args, **options)
    if not _is_enabled(manager.server_args):
        return
    front, labels = _Front(manager), LabelReader(manager)
    manager.rdmad = front
    manager.update_weights_from_tensor = functools.partial(
        front.update_from_tensor, manager.update_weights_from_tensor
    )
    http_server = sys.modules.get("sglang.srt.entrypoints.http_server")
    if http_server is not None:
        _http.call_at_start(http_server, labels.listen)  # So that /model_info is right at once.
    if hasattr(manager, "plugin_weight_update"):
        manager.plugin_weight_update = functools.partial(
            front.update_by_plugin, manager.plugin_weight_update
        )
    elif http_server is not None:
        _http.add_update_route(http_server, front.update)
        _http.watch_relabelling(http_server, labels.send)


async def order(manager: Any, options: dict[str, Any]) -> None:
    """Like /plugin_weight_update, for a framework that runs SGLang's tokenizer in its process."""
    if not hasattr(manager, "rdmad"):
        raise FailedPreconditionError(
            f"SGLang has not loaded rdmad's plug-in; if SGLANG_PLUGINS is set, add {_NAME} to it"
        )
    success, message = await manager.rdmad.update(lambda: options, lambda _: None)
    if not success:
        raise AbortedError(message)


class _Front:
    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._tasks: set[asyncio.Task[Any]] = set()

    async def update_by_plugin(self, usual: Callable[..., Any], call: Any, *rest: Any) -> Any:
        from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

        if call.handler != _NAME:
            return await usual(call, *rest)
        success, message = await self.update(lambda: call.payload, _fields_of(call))
        return PluginWeightUpdateReqOutput(success=success, message=message)

    async def update_from_tensor(self, usual: Callable[..., Any], call: Any, *rest: Any) -> Any:
        from sglang.srt.utils import MultiprocessingSerializer

        if call.load_format != LOAD_FORMAT:
            return await usual(call, *rest)

        def read() -> dict[str, Any]:
            # Open every rank's copy, because each holds shared memory until it is opened.
            copies = list(map(MultiprocessingSerializer.deserialize, call.serialized_named_tensors))
            # On this route SGLang lets requests finish, unless they are paused.
            in_flight = "continue" if self._manager.is_pause else "finish"
            return {"in_flight": in_flight} | _read_request(copies[0] if copies else ())

        return await self.update(read, _fields_of(call))

    async def update(
        self, read: Callable[[], dict[str, Any]], field: Callable[[str], Any]
    ) -> tuple[bool, str]:
        """Runs an update. Returns whether it succeeded, and a message.

        Args:
            read: Returns rdmad's options.
            field: Returns one of SGLang's own fields of the call, or None.
        """
        implied: dict[str, Any] = {}
        if field("flush_cache") is False:
            implied["keep_caches"] = True
        if field("abort_all_requests"):
            implied["in_flight"] = "abort"
        if field("selector") == "draft":
            implied["draft"] = True
        try:
            order = parse(Order, {**read(), **implied})
            if order.lora is not None:
                self._check_takes_adapters()
        except (Error, TypeError, ValueError) as error:
            return False, str(error)
        self._manager.auto_create_handle_loop()
        if order.lora is not None:
            work = self._swap_adapter(order)
        else:
            work = self._send(_orders.pack(order, weight_version=field("weight_version")))
        # Keep waiting if the caller hangs up, or the next caller would get this answer.
        return await asyncio.shield(self._spawn(work))

    def _check_takes_adapters(self) -> None:
        args = self._manager.server_args
        if not args.enable_lora:
            raise InvalidArgumentError("this server has no LoRA; start it with --enable-lora")
        if args.tokenizer_worker_num > 1:
            raise InvalidArgumentError(
                "each tokenizer worker has its own list of adapters, so the others would not serve "
                "this one; start the server with --tokenizer-worker-num 1"
            )

    async def _send(self, message: Any) -> tuple[bool, str]:
        replies = await self._manager.update_weights_from_tensor_communicator(message)
        texts = dict.fromkeys(reply.message for reply in replies)
        return all(reply.success for reply in replies), " | ".join(texts)

    async def _swap_adapter(self, order: Order) -> tuple[bool, str]:
        """Replaces an adapter. The new one has a new ID, so it shares no cached prefix."""
        from sglang.srt.lora.lora_registry import LoRARef

        manager, registry = self._manager, self._manager.lora_registry
        new = LoRARef(lora_name=order.lora, lora_path=_FROM_MEMORY, pinned=False)
        async with manager.lora_update_lock:
            success, message = await self._send(_orders.pack(order, lora_id=new.lora_id))
            if success:
                # Swap atomically, so that no request finds the name missing.
                async with registry._registry_lock.writer_lock:
                    old = registry._registry.pop(order.lora, None)
                    registry._register_adapter(new)
                manager.lora_ref_cache[order.lora] = new
                if old is not None:
                    self._spawn(self._unload_when_unused(old))
            else:
                await self._unload(new)  # Some data-parallel replicas may have loaded it.
        return success, message

    async def _unload_when_unused(self, adapter: Any) -> None:
        await self._manager.lora_registry.wait_for_unload(adapter.lora_id)
        await self._unload(adapter)

    async def _unload(self, adapter: Any) -> None:
        from sglang.srt.managers.io_struct import UnloadLoRAAdapterReqInput

        message = UnloadLoRAAdapterReqInput(lora_name=adapter.lora_name, lora_id=adapter.lora_id)
        for reply in await self._manager.update_lora_adapter_communicator(message):
            if not reply.success:
                _log.error("A spare adapter %r stays: %s", adapter.lora_name, reply.error_message)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The loop's own reference is weak.
        task.add_done_callback(self._tasks.discard)
        return task


def _fields_of(call: Any) -> Callable[[str], Any]:
    return lambda name: getattr(call, name, None)
