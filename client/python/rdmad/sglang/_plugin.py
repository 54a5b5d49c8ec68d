"""The hooks by which rdmad enters SGLang. Each process of every server runs `register`."""

from collections.abc import Callable
from typing import Any

from rdmad.sglang import _NAME, _is_enabled


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_load_format_choices

    from rdmad.sglang import _front, _http, _loader, _model

    add_load_format_choices([_NAME])
    hooks: dict[str, Callable[..., Any]] = {
        "configs.load_config.LoadConfig._verify_load_format": _loader.resolve_load_format,
        "model_executor.model_runner.ModelRunner.load_model": _loader.watch_load,
        "model_loader.loader._initialize_model": _loader.watch_build,
        "model_loader.utils.should_async_load": _model.should_use_threads,
        "managers.scheduler.Scheduler.__init__": _start_scheduler,
        "managers.scheduler.Scheduler.process_input_requests": _process_messages,
        "managers.scheduler.Scheduler.maybe_sleep_on_idle": _sleep_unless_busy,
        "managers.tokenizer_manager.TokenizerManager.__init__": _front.start_tokenizer,
        "managers.multi_tokenizer_mixin.write_data_for_multi_tokenizer": _http.share_with_workers,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _start_scheduler(init: Callable[..., None], scheduler: Any, *args: Any, **options: Any) -> None:
    init(scheduler, *args, **options)
    if _is_enabled(scheduler.server_args):
        from rdmad.sglang._replica import Replica

        scheduler.rdmad = Replica(scheduler)


def _process_messages(process: Callable[..., None], scheduler: Any, messages: list[Any]) -> None:
    if replica := getattr(scheduler, "rdmad", None):
        replica.receive(messages, lambda some: process(scheduler, some))
    else:
        process(scheduler, messages)


def _sleep_unless_busy(sleep: Callable[..., None], scheduler: Any) -> None:
    """Skips the sleep of --sleep-on-idle during an update, where it costs a second a step."""
    replica = getattr(scheduler, "rdmad", None)
    if replica is None or not replica.is_busy:
        sleep(scheduler)
