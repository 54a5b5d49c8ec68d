"""One of SGLang's models, as the updater sees it."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.model_loader.loader import DefaultModelLoader, device_loading_context

from rdmad._serving.checkpoint import find_folder
from rdmad._serving.engine import Engine
from rdmad.sglang._addresses import Addresses
from rdmad.sglang._copies import refresh_copies
from rdmad.sglang._kv_scales import KvScales
from rdmad.sglang._layers import BuiltLayer

_is_loading = contextvars.ContextVar("is_loading", default=False)
# These methods pack at most one tensor, so a layer's other tensors survive a partial update.
_SEPARABLE = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_KV_SCHEMES = ("kv_cache_scheme", "kv_cache_quant_algo")
_SCALARS = 64  # Parameters of up to this many elements are saved for `revive`.
# Slots that SGLang widens to fp32. Listed by family, since other families publish them in fp32.
_WIDENED = {
    "deepseek_v4": (".compressor.norm.weight",),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "glm4v_moe"), (".mlp.gate.weight",)),
    "gpt_oss": (".w13_weight_bias", ".w2_weight_bias", ".sinks"),
    "qwen3_next": (".A_log",),
}
_SHARED_WITH_TARGET = ("embed_tokens.weight", "lm_head.weight")


def should_use_threads(usual: Callable[[Any], bool], weight: Any) -> bool:
    """Turns off threaded loading: a rehearsal cannot see or stop writes on other threads."""
    return not _is_loading.get() and usual(weight)


class NewModel(Engine):
    """A model that has been built, and has yet to be loaded and converted."""

    def __init__(self, model: Any, config: Any, *groups: Any) -> None:
        super().__init__(model, *groups)
        self.folder = find_folder(config.model_path, config.revision)
        self._config = config
        # Loaders end by deriving tensors, such as MLA's w_kc. We defer that until all is written.
        self._derivers = [m for m in model.modules() if hasattr(type(m), "post_load_weights")]
        self._derivations: dict[Any, Callable[[], None]] = {}

    @property
    def has_recorded_kv_scales(self) -> bool:
        return False

    def load(self, weights: Iterable[tuple[str, Any]]) -> None:
        if load := getattr(DefaultModelLoader, "load_weights_only", None):
            load(self.model, weights, self.device, validate_complete=False)
        else:
            self.model.load_weights(weights)

    def layout(self) -> Hashable:
        """Returns the experts' placement, since the loader follows the load balancer."""
        experts = get_global_expert_location_metadata()
        return None if experts is None else bytes(experts.physical_to_logical_map_cpu.numpy())

    def is_required(self, name: str) -> bool:
        if name.endswith((".k_scale", ".v_scale")):
            scheme = getattr(self._config.hf_config, "quantization_config", None) or {}
            return any(scheme.get(key) for key in _KV_SCHEMES)
        is_shared = self._config.is_draft_model and name.endswith(_SHARED_WITH_TARGET)
        return not is_shared and super().is_required(name)

    def published_dtype(self, name: str) -> Any | None:
        widened = _WIDENED.get(self._config.hf_config.model_type, ())
        return self._config.dtype if name.endswith(widened) else None

    def destinations(self) -> dict[str, Any]:
        return {}  # A first load may do more than write the slots.

    def kept_as_loaded(self) -> dict[str, Any]:
        return self.slots()

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        return self._loading()

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        with self._loading():
            yield
        self._derive()

    def convert(self) -> None:
        """Ends the first load as SGLang's own loader does."""
        if convert_all := getattr(DefaultModelLoader, "postprocess_weights", None):
            convert_all(self.model, self.device)
        else:
            for module in list_layers(self.model):
                _convert(module, self.device)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        for module in self._derivers:
            module.post_load_weights = functools.partial(self._put_off, module)
        token = _is_loading.set(True)
        try:
            with _default_dtype(self._config.dtype):
                yield
        finally:
            _is_loading.reset(token)
            for module in self._derivers:
                del module.post_load_weights
                # Drop halves of fused weights, such as a q_a_proj that waits for its partner.
                getattr(module, "discard_pending_weight_halves", list)()

    def _put_off(self, module: Any, *args: Any, **options: Any) -> None:
        derive = type(module).post_load_weights
        call = inspect.signature(derive).bind(module, *args, **options)
        if call.signature.parameters.get("weight_names"):
            call.arguments["weight_names"] = None  # All layers: some bypass the loader.
        self._derivations[module] = functools.partial(derive, *call.args, **call.kwargs)

    def _derive(self) -> None:
        with _default_dtype(self._config.dtype):
            for derive in self._derivations.values():
                derive()


class ServingModel(NewModel):
    """The model of a `ModelRunner`. Each of its tensors keeps its address.

    Args:
        refuse: Raises if no model of this rank can be written now.
        target: For a draft, the target model.
    """

    def __init__(
        self,
        runner: Any,
        layers: list[BuiltLayer],
        groups: Iterable[Any],
        refuse: Callable[[Any], None],
        target: Engine | None = None,
    ) -> None:
        super().__init__(runner.model, runner.model_config, *groups)
        self._runner, self._refuse = runner, refuse
        self._wrappers = [
            (parent, key, child)
            for parent in self.model.modules()
            for key, child in parent.named_children()
            if type(child).__name__.endswith("WithLoRA")
        ]
        self._is_unwrapped = self._is_unconverted = False
        shared = {slot.data_ptr() for slot in target.slots().values()} if target else set()
        borrowed = {name: slot for name, slot in self.slots().items() if slot.data_ptr() in shared}
        self._borrowed = set(borrowed)
        with self._unwrapped():
            self._paths = {module: path for path, module in self.model.named_modules()}
            self._layers = list_layers(self.model)
        ids = set(map(id, borrowed.values()))
        own = [layer for layer in layers if layer.module in self._paths and not layer.has_any(ids)]
        self._converted = {layer.module: layer for layer in own if layer.is_converted()}
        self._changed = {layer.module: layer for layer in own if layer.is_marked()}
        self._changed |= self._converted
        self._written: Collection[Any] = self._layers
        self._kv_scales = KvScales(runner, self._layers)
        # Save small parameters for `revive`. No version may have them, as with default KV scales.
        small = (p for p in self.model.parameters() if p.numel() <= _SCALARS and not p.is_meta)
        self._constants = [(p, p.detach().to("cpu", copy=True)) for p in small if id(p) not in ids]

    @property
    def has_recorded_kv_scales(self) -> bool:
        return self._kv_scales.are_recorded

    def try_kv_scales(self, what: str, scales: dict[str, Any]) -> None:
        """Raises if `scales` differ from the CUDA graphs'. Only the loader can place each scale."""
        with torch.no_grad(), self._scope(), self._unwrapped(), self._loading():
            self._kv_scales.try_out(what, lambda: self.load(scales.items()))

    def revive(self) -> None:
        """Restores small parameters after a sleep has lost the weights, before a version loads."""
        for parameter, values in self._constants:
            parameter.data.copy_(values)

    def slots(self) -> dict[str, Any]:
        with self._unwrapped():
            return super().slots()

    def check(self) -> None:
        self._refuse(self._runner)

    def borrowed(self) -> Collection[str]:
        return self._borrowed

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        """Also records which layers to convert, because the others would be packed twice."""
        paths = {name.rpartition(".")[0] for name in touched if name not in self._borrowed}
        self._written = [module for module in self._layers if self._paths[module] in paths]
        if self._converted:
            return unfilled
        packed = {
            self._paths[module]
            for module in self._written
            if type(module.quant_method).__name__ not in _SEPARABLE
        }
        return [name for name in unfilled if name.rpartition(".")[0] in packed]

    def destinations(self) -> dict[str, Any]:
        if any(getattr(module, "_direct_weight_update_error", None) for module in self._paths):
            return {}  # SGLang says that its loader does more than write the slots.
        slots = self.slots()
        if not self._is_unconverted:
            paths = {self._paths[module] for module in self._converted}
            slots = {name: s for name, s in slots.items() if name.rpartition(".")[0] not in paths}
            for module, layer in self._converted.items():
                slots |= {f"{self._paths[module]}.{k}": s for k, s in layer.destinations().items()}
        device = self.device
        return {name: slot for name, slot in slots.items() if slot.device == device}

    def kept_as_loaded(self) -> dict[str, Any]:
        return {}

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        with self._scope(), self._unwrapped(), self._loading(), contextlib.ExitStack() as stack:
            for layer in self._changed.values():
                stack.enter_context(layer.unconverted(None))
            yield

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        device = self.device
        with self._scope(), self._unwrapped(), contextlib.ExitStack() as stack:
            addresses = {module: Addresses(module) for module in self._paths}
            stack.callback(setattr, self, "_is_unconverted", False)
            spare = self._find_room(device)
            endings = {}
            for module in self._changed.keys() & self._written:
                endings[module] = stack.enter_context(contextlib.ExitStack())
                endings[module].enter_context(self._changed[module].unconverted(spare))
            self._is_unconverted = True
            self._kv_scales.unset(self._written)
            with super().reloading():
                yield
            with _default_dtype(self._config.dtype):
                for module in self._written:  # One at a time, so that little memory is needed.
                    _convert(module, device)
                    addresses.pop(module).restore()
                    if module in endings:
                        endings[module].close()
            for old in addresses.values():
                old.restore()
            refresh_copies(self.model)
        self._kv_scales.check("it")  # A checkpoint may have scales under names that we missed.

    def _scope(self) -> Any:
        return getattr(self._runner, "weight_update_scope", contextlib.nullcontext)()

    def _find_room(self, device: Any) -> Any:
        """Returns the device for unconverted weights whose memory a conversion has freed."""
        if device.type != "cuda" or not self._converted:
            return device
        needed_bytes = sum(layer.new_bytes() for layer in self._converted.values())
        has_room = 2 * needed_bytes <= torch.cuda.mem_get_info(device)[0]
        return device if has_room else torch.device("cpu")

    @contextlib.contextmanager
    def _unwrapped(self) -> Iterator[None]:
        """Removes the wrappers of --enable-lora for the block, since they rename the slots."""
        wrappers = [] if self._is_unwrapped else self._wrappers
        was_unwrapped, self._is_unwrapped = self._is_unwrapped, True
        for parent, key, wrapper in wrappers:
            parent._modules[key] = wrapper.base_layer
        try:
            yield
        finally:
            self._is_unwrapped = was_unwrapped
            for parent, key, wrapper in wrappers:
                parent._modules[key] = wrapper


def list_layers(model: Any) -> list[Any]:
    """Returns the modules whose weights SGLang may convert."""
    return [m for m in model.modules() if getattr(m, "quant_method", None) is not None]


def _convert(module: Any, device: Any) -> None:
    with device_loading_context(module, device):
        module.quant_method.process_weights_after_loading(module)


@contextlib.contextmanager
def _default_dtype(dtype: Any) -> Iterator[None]:
    """Sets the default dtype. Before 1.0, SGLang's own helper leaves it set after an error."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)
