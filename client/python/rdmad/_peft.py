"""A PEFT model as its base model with the adapters merged in, or as an adapter alone."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

from rdmad._assembly import assemble, spread
from rdmad._checkpoint import ADAPTER_CONFIG, Outline
from rdmad._errors import InvalidArgumentError
from rdmad._local import boxes_of, on_meta, place_of, whole_of
from rdmad._module import Ties, Weights
from rdmad._rearrangement import Rearrangement
from rdmad._wrappers import plain_copy, unwrapped

_MERGEABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class _Layer(NamedTuple):
    module: Any
    prefix: str
    base_prefix: str
    # Maps each weight's name in the base model to its name in the PEFT model.
    bases: dict[str, str]
    adapters: list[str]


class Base:
    """The base model within a PEFT model.

    Attributes:
        tensors: The weights under the base model's names, with nothing merged.
        ties: The tied weights that merging does not change.
    """

    def __init__(self, module: Any, weights: Weights) -> None:
        self._weights = weights
        self._own: dict[str, list[str]] = {}
        for name in weights.tensors:
            owner, dot, key = name.rpartition(".")
            self._own.setdefault(owner + dot, []).append(key)
        self._names: dict[str, str] = {}
        self._layers: dict[str, _Layer] = {}  # By the prefix.
        self._layer_of: dict[str, _Layer] = {}
        self._visit(module, "", "", None)
        for name in weights.tensors.keys() - set(self._names.values()):
            words = name.split(".")
            prefixes = (".".join(words[:count]) + "." for count in range(1, len(words)))
            if layer := next(filter(None, map(self._layers.get, prefixes)), None):
                layer.adapters.append(name)
        self.tensors = {name: weights.tensors[old] for name, old in self._names.items()}
        unchanged = {old: name for name, old in self._names.items() if name not in self._layer_of}
        groups = [[unchanged[old] for old in tie if old in unchanged] for tie in weights.ties()]
        self.ties: Ties = tuple(tuple(group) for group in groups if len(group) > 1)

    def merged(self) -> Mapping[str, Any]:
        """Returns the merged weights, computed lazily.

        Every rank must call this: it is collective.
        """
        for name in self._layer_of:
            if (dtype := whole_of(self.tensors[name])[1]) not in _MERGEABLE:
                raise InvalidArgumentError(
                    f"tensor {name!r} is quantised, to {dtype}, so nothing can be merged into it; "
                    'give lora="adapter"'
                )
        names = sorted(name for layer in self._layers.values() for name in layer.adapters)
        return _Merged(self.tensors, self._layer_of, assemble(self._weights, names))

    def _visit(self, module: Any, old: str, new: str, layer: _Layer | None) -> None:
        module = unwrapped(module)
        if layer is None and isinstance(module, BaseTunerLayer) and not module.disable_adapters:
            layer = self._layers[old] = _Layer(module, old, new, {}, [])
        if path := _path_inwards(module):
            self._visit(_follow(module, path), f"{old}{path}.", new, layer)
            return
        for key in self._own.get(old, ()):
            self._names[new + key] = old + key
            if layer:
                layer.bases[new + key], self._layer_of[new + key] = old + key, layer
        for key, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{old}{key}.", f"{new}{key}.", layer)


def base_of(module: Any) -> Any:
    """Returns the module that would replace `module` if the adapters were merged."""
    module = unwrapped(module)
    while path := _path_inwards(module):
        module = unwrapped(_follow(module, path))
    return module


def _follow(module: Any, path: str) -> Any:
    for key in path.split("."):
        module = unwrapped(module)._modules[key]
    return module


def _path_inwards(module: Any) -> str:
    """Returns the path to the child that a PEFT module wraps, or "" for any other module."""
    if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
        if not isinstance(unwrapped(module.base_model), BaseTuner):
            raise InvalidArgumentError(
                f"{module.active_peft_config.peft_type.value} leaves no trace in the model's "
                'weights, so it cannot be merged; give lora="adapter"'
            )
        return "base_model"
    if isinstance(module, BaseTuner):
        return "model"
    if isinstance(module, BaseTunerLayer):
        return "base_layer"
    if isinstance(module, ModulesToSaveWrapper):
        active = [] if module.disable_adapters else module.active_adapters
        is_saved = active and all(name in module.modules_to_save for name in active)
        return f"modules_to_save.{active[0]}" if is_saved else "original_module"
    return "token_adapter" if isinstance(module, AuxiliaryTrainingWrapper) else ""


class _Merged(Mapping[str, Any]):
    """Holds the merged weights of one layer at a time."""

    def __init__(
        self, tensors: dict[str, Any], layer_of: dict[str, _Layer], adapters: dict[str, Any]
    ) -> None:
        self._tensors, self._layer_of, self._adapters = tensors, layer_of, adapters
        self._ready: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, name: str) -> Any:
        if name not in self._layer_of:
            return self._tensors[name]
        if name not in self._ready:
            with torch.inference_mode(False), torch.no_grad():
                self._ready = self._merge(self._layer_of[name])
        return self._ready.pop(name)

    def _merge(self, layer: _Layer) -> dict[str, Any]:
        """Runs PEFT's own merge on a copy of the layer, with NaN for what other ranks hold.

        A method that needs other ranks' elements, as DoRA needs whole rows, then yields NaNs.
        """
        state = {name: self._adapters[name] for name in layer.adapters}
        for name, old in layer.bases.items():
            state[old] = spread(name, self._tensors[name], torch.nan)
        twin = plain_copy(layer.module, {n.removeprefix(layer.prefix): t for n, t in state.items()})
        del state
        try:
            wholes = _fold(twin).state_dict(prefix=layer.base_prefix)
        except (NotImplementedError, ValueError) as error:
            raise InvalidArgumentError(
                f'PEFT cannot merge the layer {layer.prefix[:-1]!r} ({error}); give lora="adapter"'
            ) from error
        return {name: self._share(name, wholes[name]) for name in layer.bases}

    def _share(self, name: str, whole: Any) -> Any:
        """Returns this rank's boxes of a merged weight, laid out like those of the base weight."""
        shares = []
        for box in boxes_of(name, self._tensors[name]):
            own = box.tensor
            share = torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=own.device)
            share.copy_(whole[place_of(box)])
            if share.shape != whole.shape and share.isnan().any():
                raise InvalidArgumentError(
                    f"merging into {name!r} gives NaN: either training has diverged, or the method "
                    "needs parts of the weight that other ranks hold, as DoRA needs whole rows; "
                    'give lora="adapter", or shard by rows'
                )
            shares.append(type(box)(share, box.global_shape, box.offset))
        return shares


def _fold(module: Any) -> Any:
    if isinstance(module, BaseTunerLayer):
        if unload := getattr(module, "unload_and_optionally_merge_module", None):
            module = unload(merge=True, safe_merge=False, adapter_names=None)
        else:
            module.merge()
            module = module.get_base_layer()
    for key, child in module._modules.items():
        module._modules[key] = child if child is None else _fold(child)
    return module


def adapter_of(module: Any, tensors: Mapping[str, Any]) -> tuple[Rearrangement, Outline]:
    """Returns the active adapter's tensors and configuration, as PEFT saves them."""
    stand_ins = {name: on_meta(value) for name, value in tensors.items()}
    twin = plain_copy(module, stand_ins)
    active = _active_adapters(twin)
    if len(active) != 1:
        raise InvalidArgumentError(
            f"the model has the active adapters {active}, and a version holds one; choose it with "
            "set_adapter(), or push them merged"
        )
    prefix = "" if isinstance(twin, peft.PeftModel) else "base_model.model."

    def select(state: dict[str, Any]) -> dict[str, Any]:
        # By default, this would ask a hub whether the vocabulary has changed.
        saved = peft.get_peft_model_state_dict(twin, state, active[0], save_embedding_layers=False)
        return {prefix + name: tensor for name, tensor in saved.items()}

    rearrangement = Rearrangement(select, tensors)
    config = twin.peft_config[active[0]].to_dict() | {"inference_mode": True}
    files = {ADAPTER_CONFIG: json.loads(json.dumps(config, default=sorted))}
    return rearrangement, Outline(rearrangement.shapes, files=files)


def _active_adapters(twin: Any) -> list[str]:
    if isinstance(twin, peft.PeftModel):
        return list(twin.active_adapters)
    layers = (module for module in twin.modules() if isinstance(module, BaseTunerLayer))
    return sorted({name for layer in layers for name in layer.active_adapters})
