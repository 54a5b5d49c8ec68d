"""The ways to write a serving model's weights, which may be in a kernel's layout by now."""

import contextlib
import importlib
import importlib.util
from collections.abc import Collection, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.model_loader import reload, weight_utils
from vllm.model_executor.model_loader.reload import layerwise

from rdmad._errors import FailedPreconditionError
from rdmad._serving.checks import layer_of
from rdmad._serving.lesson import Place

# Their processing after a load leaves the values alone, if it leaves the layout alone.
_PLAIN_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_PLAIN_MOE_BACKENDS = ("TRITON", "BATCHED_TRITON", "OOT")


def _optional(name: str) -> Any:
    """Older releases reload only layer by layer."""
    path = f"{reload.__name__}.{name}"
    return importlib.import_module(path) if importlib.util.find_spec(path) else None


_direct, _lifecycle = _optional("direct"), _optional("lifecycle")


@contextlib.contextmanager
def as_in_an_update() -> Iterator[None]:
    """Meanwhile loaders accept a call that has only some of the tensors."""
    if _lifecycle is not None:
        _lifecycle._weight_update_active = True
    try:
        yield
    finally:
        if _lifecycle is not None:
            _lifecycle._weight_update_active = False


class Reload:
    """The methods are as those of an Engine. `slots` are the model's, as it serves."""

    loses_stray_writes = False  # Those that are not made by a slot's `weight_loader`.

    def __init__(self, model: Any, model_config: Any, device: Any) -> None:
        self._model, self._model_config, self._device = model, model_config, device

    def check(self) -> None:
        pass

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        del unfilled, touched
        return []

    def destinations(self, slots: dict[str, Any]) -> dict[str, Any]:
        return slots

    def kept_as_loaded(self, slots: dict[str, Any]) -> dict[str, Any]:
        del slots
        return {}

    def around_writes(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError


class Direct(Reload):
    """vLLM views each slot in the checkpoint's layout, and processes all of them afterwards."""

    def check(self) -> None:
        try:
            _direct._check_params_kept(self._model)
            _direct._checkpoint_views(self._model)
        except RuntimeError as error:
            raise FailedPreconditionError(
                f"vLLM cannot reload this model in place ({error}); start it with "
                "VLLM_RELOAD_MODE=layerwise"
            ) from error

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        return unfilled  # They would be processed twice.

    def destinations(self, slots: dict[str, Any]) -> dict[str, Any]:
        # `plan_loads` gives these too, but only once a reload has begun, and has zeroed some.
        views = {id(slot): view for slot, view in _direct._checkpoint_views(self._model)}
        return {n: views.get(id(slot), slot) for n, slot in slots.items() if hasattr(slot, "_ckpt")}

    @contextlib.contextmanager
    def around_writes(self) -> Iterator[None]:
        reload.start_reload(self._model)
        # Its check that all was loaded sees only its loader's writes. Ours was made beforehand.
        self._model._loaded_params = None
        yield
        reload.finish_reload(self._model, self._model_config, self._device)


class InPlace(Reload):
    """Every slot still holds what was loaded, so only what is derived from them is made anew."""

    @contextlib.contextmanager
    def around_writes(self) -> Iterator[None]:
        yield
        with torch.device(self._device):
            if finalize := getattr(weight_utils, "finalize_model_weights", None):
                finalize(self._model)
                return
            for layer in self._model.modules():  # As older releases end a reload.
                if isinstance(layer, Attention | MLAAttention):
                    layer.process_weights_after_loading(self._model_config.dtype)


class Layerwise(Reload):
    """vLLM builds each layer anew as its tensors come, processes it, and copies it over the old."""

    loses_stray_writes = True

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        layers = set(map(layer_of, touched))
        return [name for name in unfilled if layer_of(name) in layers]

    def destinations(self, slots: dict[str, Any]) -> dict[str, Any]:
        return {}

    def kept_as_loaded(self, slots: dict[str, Any]) -> dict[str, Any]:
        kept = {id(t) for m in self._model.modules() if _is_plain(m) for t in _own(m).values()}
        return {name: slot for name, slot in slots.items() if id(slot) in kept}

    @contextlib.contextmanager
    def around_writes(self) -> Iterator[None]:
        with _putting_back(self._model), torch.device(self._device):
            reload.initialize_layerwise_reload(self._model)
            yield
            reload.finalize_layerwise_reload(self._model, self._model_config)


def choose_reload(model: Any, vllm_config: Any, model_config: Any, device: Any) -> Reload:
    if _direct is not None and _direct.reloads_directly(model):
        return Direct(model, model_config, device)
    offload = vllm_config.offload_config
    is_offloaded = offload.prefetch.offload_group_size > 0 or offload.uva.cpu_offload_gb > 0
    is_plain = not is_offloaded and all(map(_is_plain, model.modules()))
    return (InPlace if is_plain else Layerwise)(model, model_config, device)


def _own(layer: Any) -> dict[str, Any]:
    return {key: t for key, t in (layer._parameters | layer._buffers).items() if t is not None}


def _is_plain(layer: Any) -> bool:
    """Whether vLLM serves with a layer's slots as its loader left them."""
    method = getattr(layer, "quant_method", None)
    if method is not None and _own(layer) and type(method).__name__ not in _PLAIN_METHODS:
        backend = getattr(getattr(method, "unquantized_backend", None), "name", None)
        if backend not in _PLAIN_MOE_BACKENDS:
            return False
    parameters, _ = layerwise.get_layerwise_info(layer).restore_metadata
    own = _own(layer)
    return all(
        key in own and Place.of(own[key], own[key]) == Place.of(made, made)
        for key, made in parameters.items()
    )


@contextlib.contextmanager
def _putting_back(model: Any) -> Iterator[None]:
    """After an error, no layer stays on the meta device."""
    try:
        yield
    except BaseException:
        for layer in model.modules():
            info = layerwise.get_layerwise_info(layer)
            if info.kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
            info.reset()
        raise
