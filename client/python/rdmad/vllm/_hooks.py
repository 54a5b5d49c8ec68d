"""Where rdmad enters vLLM's engine. For a server that does not use it, each hook passes through."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore, EngineCoreProc
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.engine.llm_engine import LLMEngine

from rdmad._errors import InvalidArgumentError
from rdmad.vllm._core import Core
from rdmad.vllm._lora import load_adapter
from rdmad.vllm._lora_path import is_ours
from rdmad.vllm._wrapping import attached, wrap_for_class


def install() -> None:
    wrap_for_class(EngineCore, "collective_rpc", _collective_rpc)
    wrap_for_class(EngineCore, "add_lora", _add_lora)
    wrap_for_class(EngineCoreProc, "add_request", _add_request)
    wrap_for_class(LLMEngine, "add_request", _add_request_in_process)
    wrap_for_class(EngineCore, "sleep", _sleep)
    wrap_for_class(DPEngineCoreProc, "run_busy_loop", _run_busy_loop)
    wrap_for_class(EngineCoreProc, "run_busy_loop", _run_busy_loop)
    wrap_for_class(InprocClient, "get_output", _get_output)
    wrap_for_class(WorkerLoRAManager, "_load_adapter", load_adapter)


def _is_loader(core: Any) -> bool:
    return bool(core.vllm_config.load_config.load_format == "rdmad")


def _is_backend(core: Any) -> bool:
    return getattr(core.vllm_config.weight_transfer_config, "backend", None) == "rdmad"


def _is_in_use(core: Any) -> bool:
    extension = core.vllm_config.parallel_config.worker_extension_cls or ""
    return _is_loader(core) or _is_backend(core) or extension.startswith("rdmad.")


def _collective_rpc(
    call: Callable[..., Any],
    core: Any,
    method: Any,
    timeout: float | None = None,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    named = kwargs or {}
    if method == "rdmad_install":
        return attached(Core, core).update(method, args, named, named)
    if method == "update_weights" and _is_backend(core):
        return attached(Core, core).update(
            method, args, named, args[0] if args else named["update_info"]
        )
    if method == "rdmad_stage" or (method == "init_weight_transfer_engine" and _is_backend(core)):
        return attached(Core, core).stage(method, args, named)
    is_given_weights = bool(args) or named.get("weights_iterator") is not None
    if method == "reload_weights" and _is_loader(core) and not is_given_weights:
        if named.get("weights_path"):
            raise InvalidArgumentError("this server loads from rdmad; push that folder instead")
        return attached(Core, core).reload(lambda: call(method, timeout, args, kwargs))
    results = call(method, timeout, args, kwargs)
    is_other_backend = method == "finish_weight_update" and not _is_backend(core)
    if (method == "reload_weights" or is_other_backend) and _is_in_use(core):
        attached(Core, core).note_other_weights()
    return results


def _add_lora(add: Callable[[Any], Any], core: Any, lora_request: Any) -> Any:
    if is_ours(lora_request.lora_path):
        return attached(Core, core).adapters.add(lora_request)
    return add(lora_request)


def _admit(core: Any, lora_request: Any) -> None:
    if lora_request is not None and is_ours(lora_request.lora_path):
        attached(Core, core).adapters.admit(lora_request)


def _add_request(add: Callable[..., None], core: Any, request: Any, *args: Any) -> None:
    try:
        _admit(core, request.lora_request)
    except Exception:
        core._handle_request_preproc_error(request)  # It logs the cause, and fails the request.
    else:
        add(request, *args)


def _add_request_in_process(add: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """Admits the adapter early. If the core refused it, an in-process engine would hang."""
    if isinstance(engine.engine_core, InprocClient):
        given = inspect.signature(add).bind(*args, **kwargs).arguments
        _admit(engine.engine_core.engine_core, given.get("lora_request"))
    return add(*args, **kwargs)


def _sleep(sleep: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_in_use(core):
        attached(Core, core)
    return sleep(*args, **kwargs)


def _run_busy_loop(run: Callable[[], Any], core: Any) -> Any:
    if _is_loader(core):
        attached(Core, core).follow_in_loop()
    return run()


def _get_output(step: Callable[[], Any], client: Any) -> Any:
    if _is_loader(client.engine_core):
        attached(Core, client.engine_core).follow_at_step()
    return step()
