"""A model's first load: from rdmad with --load-format rdmad, or else observed as it reads files."""

import contextvars
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from sglang.srt.distributed import parallel_state
from sglang.srt.model_loader.loader import DefaultModelLoader

from rdmad._errors import InvalidArgumentError, UsageWarning
from rdmad._serving.request import Request, StartUp, parse
from rdmad._serving.updater import Updater
from rdmad.sglang import _NAME, _is_enabled
from rdmad.sglang._kv_scales import ScaleCheckingUpdater
from rdmad.sglang._layers import BuiltLayer
from rdmad.sglang._model import NewModel, list_layers


@dataclasses.dataclass
class Loaded:
    """One `ModelRunner`'s model. It has options and an updater if it came from rdmad."""

    runner: Any
    layers: list[BuiltLayer] = dataclasses.field(default_factory=list)
    options: StartUp | None = None
    updater: Updater | None = None


# The target, and then any drafts, until the scheduler of this process takes them.
loaded: list[Loaded] = []
_loading: contextvars.ContextVar[Loaded | None] = contextvars.ContextVar("loading", default=None)


def resolve_load_format(verify: Callable[[Any], None], config: Any) -> None:
    if config.load_format == _NAME:
        config.load_format = Loader
    verify(config)


def watch_load(load: Callable[..., Any], runner: Any, *args: Any, **options: Any) -> Any:
    if not (loaded or _is_enabled(runner.server_args)):
        return load(runner, *args, **options)
    loaded.append(Loaded(runner))
    token = _loading.set(loaded[-1])
    try:
        return load(runner, *args, **options)
    finally:
        _loading.reset(token)


def watch_build(build: Callable[..., Any], *args: Any, **options: Any) -> Any:
    model = build(*args, **options)
    if current := _loading.get():
        current.layers = [BuiltLayer(module) for module in list_layers(model)]
    return model


def list_groups() -> list[Any]:
    """Returns the process groups of a stage's ranks, and then of the pipeline stages."""
    return [parallel_state.get_tp_group().cpu_group, parallel_state.get_pp_group().cpu_group]


class Loader(DefaultModelLoader):
    """Loads from rdmad at start-up. Later loads, such as /update_weights_from_disk, read files."""

    def __init__(self, config: Any) -> None:
        self._options = parse(StartUp, config.model_loader_extra_config or {})
        super().__init__(
            dataclasses.replace(config, load_format="auto", model_loader_extra_config={})
        )

    def load_weights_and_postprocess(self, model: Any, weights: Any, target_device: Any) -> None:
        current = _loading.get()
        if current is None:
            has_loaded = False
        elif current is loaded[0]:
            has_loaded = self._start_target(model, current)
        else:
            has_loaded = self._start_draft(model, current.runner.model_config)
        if not has_loaded:
            super().load_weights_and_postprocess(model, weights, target_device)

    def _start_target(self, model: Any, current: Loaded) -> bool:
        engine = NewModel(model, current.runner.model_config, *list_groups())
        engine.sees_all_ranks = not current.runner.server_args.speculative_algorithm
        updater = ScaleCheckingUpdater(engine)
        updater.is_reader = not self._options.follow
        updater.start(self._options)
        engine.convert()
        current.options, current.updater = self._options, updater
        return True

    def _start_draft(self, model: Any, config: Any) -> bool:
        target, options = loaded[0], self._options
        served = target.updater and target.updater.serving
        request = Request(model=options.model, timeout=options.timeout, verify=options.verify)
        if options.draft_model is not None:
            request = dataclasses.replace(request, model=options.draft_model)
        elif served and config.model_path == target.runner.model_config.model_path:
            request = dataclasses.replace(request, **served._asdict())
        else:
            return False
        engine = NewModel(model, config, parallel_state.get_tp_group().cpu_group)
        engine.sees_all_ranks = False
        updater = Updater(engine)
        updater.is_reader = False
        try:
            updater.start(request)
        except InvalidArgumentError as error:
            if options.draft_model is not None:
                raise
            warnings.warn(f"the draft is read from its files: {error}", UsageWarning, stacklevel=1)
            return False
        finally:
            updater.close()
        engine.convert()
        return True
