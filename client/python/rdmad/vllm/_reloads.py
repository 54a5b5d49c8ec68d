"""The ways to write a serving model's weights, which may be in a kernel's layout by now."""

import abc
import contextlib
import importlib
import importlib.util
from collections.abc import Collection, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise
from vllm.utils.torch_utils import set_default_torch_dtype

from rdmad._errors import FailedPreconditionError
from rdmad._serving.checks import layer_of
from rdmad._serving.lesson import Place

# These methods change no values after a load, as long as they leave the layout alone.
_PLAIN_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_PLAIN_MOE_BACKENDS = ("TRITON", "BATCHED_TRITON")


def _optional(name: str) -> Any:
    """Imports a module of vLLM's reload package, or returns None in older releases."""
    path = f"{reload.__name__}.{name}"
    return importlib.import_module(path) if importlib.util.find_spec(path) else None


_direct, _lifecycle = _optional("direct"), _optional("lifecycle")


@contextlib.contextmanager
def as_in_an_update() -> Iterator[None]:
    """Makes loaders accept a call that has only some of the tensors, for the block."""
    if _lifecycle is not None:
        _lifecycle._weight_update_active = True
    try:
        yield
    finally:
        if _lifecycle is not None:
            _lifecycle._weight_update_active = False


class Reload(abc.ABC):
    """A way to reload. The methods match Engine's, and `slots` are those of the serving model."""

    def __init__(self, model: Any, model_config: Any, device: Any) -> None:
        self._model, self._model_config, self._device = model, model_config, device

    @abc.abstractmethod
    def check(self) -> None: ...

    @abc.abstractmethod
    def is_rebuilt(self, name: str) -> bool:
        """Whether a slot keeps only the writes that its `weight_loader` makes."""

    @abc.abstractmethod
    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]: ...

    @abc.abstractmethod
    def destinations(self, slots: dict[str, Any]) -> dict[str, Any]: ...

    @abc.abstractmethod
    def around_writes(self) -> contextlib.AbstractContextManager[None]: ...


class InPlace(Reload):
    """Writes the slots directly, for a model that vLLM serves exactly as it was loaded."""

    def check(self) -> None:
        pass

    def is_rebuilt(self, name: str) -> bool:
        return False

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        return []

    def destinations(self, slots: dict[str, Any]) -> dict[str, Any]:
        return slots

    def around_writes(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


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

    def is_rebuilt(self, name: str) -> bool:
        return False

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        return unfilled  # Unfilled slots would be processed twice.

    def destinations(self, slots: dict[str, Any]) -> dict[str, Any]:
        # `plan_loads` also has these views, but only after a reload has begun and zeroed some.
        views = {id(slot): view for slot, view in _direct._checkpoint_views(self._model)}
        return {n: views.get(id(slot), slot) for n, slot in slots.items() if hasattr(slot, "_ckpt")}

    @contextlib.contextmanager
    def around_writes(self) -> Iterator[None]:
        reload.start_reload(self._model)
        # Disable vLLM's completeness check, which sees only its loader's writes. Ours ran earlier.
        self._model._loaded_params = None
        yield
        reload.finish_reload(self._model, self._model_config, self._device)


class Layerwise(Reload):
    """vLLM rebuilds a layer as its tensors arrive, processes it, and copies it over the old one.

    vLLM is given only the layers that need that. The others are written in place.
    """

    def __init__(self, model: Any, model_config: Any, device: Any, *, is_offloaded: bool) -> None:
        super().__init__(model, model_config, device)
        self._is_offloaded = is_offloaded
        # An attention layer derives tensors from its neighbours' when its reload ends.
        self._rebuilt = {
            path: layer
            for path, layer in model.named_modules(remove_duplicate=False)
            if is_offloaded or isinstance(layer, Attention | MLAAttention) or not _is_plain(layer)
        }

    def check(self) -> None:
        if self._is_offloaded and _direct is None:
            raise FailedPreconditionError(
                "this release of vLLM cannot reload weights that it offloads; upgrade it, or start "
                "it without offloading"
            )

    def is_rebuilt(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._rebuilt

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        layers = set(map(layer_of, touched))
        return [name for name in unfilled if self.is_rebuilt(name) and layer_of(name) in layers]

    def destinations(self, slots: dict[str, Any]) -> dict[str, Any]:
        return {name: slot for name, slot in slots.items() if not self.is_rebuilt(name)}

    @contextlib.contextmanager
    def around_writes(self) -> Iterator[None]:
        model, dtype = self._model, self._model_config.dtype
        with _putting_back(model), torch.device(self._device), set_default_torch_dtype(dtype):
            model.modules = self._rebuilt.values  # vLLM takes no list of layers.
            try:
                reload.initialize_layerwise_reload(model)
            finally:
                del model.modules
            yield
            reload.finalize_layerwise_reload(model, self._model_config)


def choose_reload(model: Any, vllm_config: Any, model_config: Any, device: Any) -> Reload:
    offload = vllm_config.offload_config
    is_offloaded = offload.prefetch.offload_group_size > 0 or offload.uva.cpu_offload_gb > 0
    if not is_offloaded and all(_is_plain(m) and not _derives(m) for m in model.modules()):
        return InPlace(model, model_config, device)
    if _direct is not None and _direct.reloads_directly(model):
        return Direct(model, model_config, device)
    return Layerwise(model, model_config, device, is_offloaded=is_offloaded)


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


def _derives(layer: Any) -> bool:
    """Whether a layer may compute something from the weights, after a load."""
    if type(layer) is Attention:
        return getattr(layer.impl, "sinks", None) is not None
    is_method = isinstance(layer, QuantizeMethodBase)
    return hasattr(layer, "process_weights_after_loading") and not is_method


@contextlib.contextmanager
def _putting_back(model: Any) -> Iterator[None]:
    """Restores the layers after an error, so that none stays on the meta device."""
    try:
        yield
    except BaseException:
        for layer in model.modules():
            info = layerwise.get_layerwise_info(layer)
            if info.kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
            info.reset()
        raise
