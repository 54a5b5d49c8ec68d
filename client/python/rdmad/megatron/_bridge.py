"""Megatron-Bridge's mappings, traced on one rank with nothing sent."""

import functools
import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from rdmad._errors import InvalidArgumentError
from rdmad.megatron._conversion import Conversion, Peers, held_elsewhere
from rdmad.megatron._stage import Place
from rdmad.megatron._weights import Weight

_OLDEST = (0, 8)  # Earlier mappings may not know Megatron's newer layouts, and would not say so.
# A bridge that overrides one of these changes the weights outside its mappings.
_EXPORT_STEPS = ("stream_weights_megatron_to_hf", "_stream_weight_events_megatron_to_hf")


class Bridge:
    """The mappings of one architecture."""

    def __init__(self, bridge: Any) -> None:
        self._bridge = bridge
        self._registry = bridge.mapping_registry()

    def conversions(self, weight: Weight) -> Iterator[Conversion]:
        """Yields the weight's conversion, if Megatron-Bridge has a mapping for it."""
        if (mapping := self._registry.megatron_to_hf_lookup(weight.name)) is not None:
            names = mapping.hf_param
            listed = [names] if isinstance(names, str) else list(names.values())
            yield Conversion(listed, functools.partial(self._run, mapping, weight))

    def _run(self, mapping: Any, weight: Weight, part: Any, peers: Peers) -> dict[str, Any]:
        if getattr(mapping, "is_grouped_export", False):
            raise InvalidArgumentError(
                f"the checkpoint stacks all experts in {mapping.hf_param!r}, which is not "
                "supported from Megatron; export the weights and push them by name"
            )
        alone = Peers(Place(0, 1))  # Each pipeline stage and expert rank pushes its own tensors.
        mapping.set_process_groups_from_pg_collection(
            SimpleNamespace(pp=alone, ep=alone, tp=peers, expt_tp=peers)
        )
        task = _model_bridge().WeightConversionTask(
            param_name=weight.name,
            global_param_name=weight.name,
            mapping=mapping,
            megatron_module=weight.module,
            param_weight=part,
        )
        with _Unsent():
            made = mapping.megatron_to_hf(part, weight.module)
            return dict(self._bridge.maybe_modify_converted_hf_weight(task, made, {}))


def find_bridge(config: Any, models: list[Any]) -> Bridge | None:
    """Returns None if Megatron-Bridge is missing, too old, or does not know the architecture."""
    try:
        package = importlib.import_module("megatron.bridge")
    except ModuleNotFoundError:
        return None
    if tuple(map(int, package.__version__.split(".")[:2])) < _OLDEST:
        return None
    try:
        auto = package.AutoBridge.from_hf_config(config)
    except ValueError:
        return None
    bridge, base = auto._model_bridge, _model_bridge().MegatronModelBridge
    if any(getattr(type(bridge), s, None) is not getattr(base, s, None) for s in _EXPORT_STEPS):
        raise InvalidArgumentError(
            f"Megatron-Bridge's {type(bridge).__name__} exports by steps of its own, which cannot "
            "be followed without gathering; push what its export_hf_weights yields"
        )
    bridge.hf_pretrained = bridge.hf_config = config
    bridge.validate_hf_export(models)
    return Bridge(bridge)


def _model_bridge() -> Any:
    return importlib.import_module("megatron.bridge.models.conversion.model_bridge")


class _Unsent(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Fakes a mapping's all-gather: this rank's part is in the result, and the rest is empty."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "empty_like":
            return held_elsewhere(args[0])
        if name == "all_gather":
            gathered, part = args[:2]
            gathered[:] = kwargs["group"].gather(part)
            return None
        return function(*args, **kwargs)
