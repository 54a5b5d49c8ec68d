"""How a vLLM model is rehearsed and reloaded."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group

import rdmad
from rdmad._serving.updater import Engine

_RELOAD = "vllm.model_executor.model_loader.reload"


class NewModel(Engine):
    """One that is being loaded for the first time."""

    def __init__(self, model: Any, *more_groups: Any) -> None:
        super().__init__(model, get_tp_group().cpu_group, get_pp_group().cpu_group, *more_groups)

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        # vLLM wraps loaders to count and convert what arrives, which a rehearsal must not set off.
        with contextlib.ExitStack() as undo:
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                loader: Any = getattr(tensor, "weight_loader", None)
                while getattr(loader, "__name__", "") == "online_process_loader":
                    undo.callback(setattr, tensor, "weight_loader", loader)
                    loader = tensor.weight_loader = loader.__wrapped__
            yield


class ServingModel(NewModel):
    """One whose weights may be in a kernel's layout, which only vLLM can convert them to."""

    def __init__(self, model: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(model)
        self._config = vllm_config
        self._device = device
        self._reload: Any = None
        with contextlib.suppress(ModuleNotFoundError):
            self._reload = importlib.import_module(_RELOAD)
        model_config = vllm_config.model_config
        if self._reload is None and (model_config.quantization or device.type == "cpu"):
            raise rdmad.FailedPreconditionError(
                "this release of vLLM cannot reload weights that it has repacked; upgrade it"
            )
        is_direct = getattr(getattr(self._reload, "direct", None), "reloads_directly", None)
        self._is_direct = bool(is_direct and is_direct(model))
        if device.type == "cpu" and self._is_direct:
            raise rdmad.FailedPreconditionError(
                "on a CPU, vLLM's direct reload fails half-way; set VLLM_RELOAD_MODE=layerwise"
            )

    def cannot_keep(self, unfilled: list[str], touched: set[str]) -> list[str]:
        """A direct reload needs everything. Otherwise a layer that gets anything is made anew."""
        if self._reload is None:
            return []
        layers = {name.rpartition(".")[0] for name in touched}
        return [name for name in unfilled if self._is_direct or name.rpartition(".")[0] in layers]

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(set_current_vllm_config(self._config))
            for layer in list(self.model.modules()) if self._reload else []:
                for held in (layer._parameters, layer._buffers, layer._non_persistent_buffers_set):
                    undo.callback(held.update, held.copy())
                    undo.callback(held.clear)
                info = self._reload.layerwise.get_layerwise_info(layer)
                self._reload.meta.restore_layer_on_meta(layer, info)
            with super().rehearsing():
                yield

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        reload, model_config = self._reload, self._config.model_config
        with set_current_vllm_config(self._config):
            if reload is None:
                yield
            elif hasattr(reload, "start_reload"):
                reload.start_reload(self.model)
                yield
                reload.finish_reload(self.model, model_config, self._device)
            else:
                reload.initialize_layerwise_reload(self.model)
                yield
                reload.finalize_layerwise_reload(self.model, model_config)
