"""A vLLM model that is serving, as the updater sees it."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from rdmad._errors import FailedPreconditionError
from rdmad._serving.engine import Engine
from rdmad.vllm._model import Model, replica_groups
from rdmad.vllm._reloads import as_in_an_update, choose_reload

_STRAY_WRITE = (
    "the model's loader writes it in a way that vLLM's layerwise reload discards; use a release "
    "and settings with which vLLM reloads directly"
)


class ServingModel(Model):
    """A serving model. Rehearsals use the meta tensors that vLLM keeps of the model as built."""

    def __init__(
        self, model: Any, vllm_config: Any, model_config: Any, *groups: Any, is_draft: bool = False
    ) -> None:
        super().__init__(model, model_config, *groups, is_draft=is_draft)
        self._config = vllm_config
        self._loaders_running = 0
        self._rebuilt: set[int] = set()  # In a rehearsal, the slots whose loaders are counted.
        with self._without_lora():
            self._reload = choose_reload(model, vllm_config, model_config, self.device)
            # Walk the layers once here, because a walk would add milliseconds to every pause.
            layers = dict(model.named_modules(remove_duplicate=False))
        self._tables = [
            (f"{path}." if path else "", table)
            for path, layer in layers.items()
            for table in (layer._parameters, layer._buffers)
        ]
        self._validators = [m for m in layers.values() if hasattr(m, "validate_weight_reload")]

    def slots(self) -> dict[str, Any]:
        return {
            prefix + key: slot
            for prefix, table in self._tables
            for key, slot in table.items()
            if slot is not None
        }

    def check(self) -> None:
        if self._config.parallel_config.enable_eplb:
            raise FailedPreconditionError(
                "vLLM loads experts by their first placement, which EPLB changes, so an update "
                "would mix them up; start the server without --enable-eplb"
            )
        for layer in self._validators:
            layer.validate_weight_reload()
        self._reload.check()

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        return self._reload.cannot_keep(unfilled, touched)

    def destinations(self) -> dict[str, Any]:
        return self._reload.destinations(self.slots())

    def would_lose(self, slot: Any) -> str | None:
        return _STRAY_WRITE if id(slot) in self._rebuilt and self._loaders_running == 0 else None

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        with self._as_loading(), contextlib.ExitStack() as undo:
            for layer in list(self.model.modules()):
                for held in (layer._parameters, layer._buffers, layer._non_persistent_buffers_set):
                    undo.callback(held.update, held.copy())
                    undo.callback(held.clear)
                meta.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
            undo.enter_context(super().rehearsing())
            undo.callback(self._rebuilt.clear)
            for name, slot in self.slots().items():
                if slot.is_meta and self._reload.is_rebuilt(name):
                    self._rebuilt.add(id(slot))
                    undo.callback(vars(slot).update, vars(slot).copy())
                    undo.callback(vars(slot).clear)
                    loader = getattr(slot, "weight_loader", default_weight_loader)
                    slot.weight_loader = self._counted(loader)
            yield

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        with self._as_loading(), self._reload.around_writes():
            yield

    @contextlib.contextmanager
    def _as_loading(self) -> Iterator[None]:
        with set_current_vllm_config(self._config), self._without_lora(), as_in_an_update():
            yield

    @contextlib.contextmanager
    def _without_lora(self) -> Iterator[None]:
        """Removes the LoRA wrappers for the block, so that layers have the loader's names."""
        with contextlib.ExitStack() as undo:
            for parent in list(self.model.modules()) if self._config.lora_config else ():
                for key, child in parent._modules.items():
                    if isinstance(child, BaseLayerWithLoRA):
                        undo.callback(parent._modules.__setitem__, key, child)
                        parent._modules[key] = child.base_layer
            yield

    def _counted(self, loader: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(loader)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._loaders_running += 1
            try:
                return loader(*args, **kwargs)
            finally:
                self._loaders_running -= 1

        return counted


class Target(ServingModel):
    """The target model, whose tokens are served.

    Args:
        runner: vLLM's model runner, which has the draft.
    """

    def __init__(self, model: Any, vllm_config: Any, runner: Any) -> None:
        super().__init__(model, vllm_config, vllm_config.model_config, *replica_groups())
        self.sees_all_ranks = distributed.get_dp_group().world_size == 1
        self._runner = runner
        speculation = vllm_config.speculative_config
        if (draft := _find_draft(runner)) is not None:
            self.draft = _Draft(draft, vllm_config, model, runner)
        elif runner is not None and speculation and not distributed.get_pp_group().is_last_rank:
            self.draft = Engine(_NoLayers())  # The real draft is on the last stage.

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        with super().reloading():
            yield
        if refresh := getattr(self._runner, "on_target_weights_replaced", None):
            refresh()  # Recomputes what a draft derives from its target.


class _Draft(ServingModel):
    def __init__(self, model: Any, vllm_config: Any, target: Any, runner: Any) -> None:
        self._speculation = speculation = vllm_config.speculative_config
        own = getattr(speculation, "apply_draft_overrides", lambda config: config)(vllm_config)
        super().__init__(model, own, speculation.draft_model_config, is_draft=True)
        self.is_in_targets_checkpoint = self.model_config.model == vllm_config.model_config.model
        self._target = target
        self._as_only_stage = getattr(runner, "draft_context", contextlib.nullcontext)

    def borrowed(self) -> Collection[str]:
        theirs = {id(parameter) for parameter in self._target.parameters()}
        return [name for name, slot in self.slots().items() if id(slot) in theirs]

    def check(self) -> None:
        for option in ("draft_lm_head_quantization", "prefill_context_kv_only"):
            if getattr(self._speculation, option, None):
                raise FailedPreconditionError(
                    f"a draft cannot be updated with {option}; start the server without it"
                )
        super().check()

    @contextlib.contextmanager
    def _as_loading(self) -> Iterator[None]:
        with self._as_only_stage(), super()._as_loading():
            yield


class _NoLayers(torch.nn.Module):
    def load_weights(self, weights: Any) -> None:
        pass


def _find_draft(runner: Any) -> Any:
    """Returns the draft model, if any. vLLM's two model runners keep it in different places."""
    proposer = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    draft: Any = getattr(proposer, "model", None)
    draft = draft.unwrap() if hasattr(type(draft), "unwrap") else draft  # A CUDA graph wrapper.
    return draft if isinstance(draft, torch.nn.Module) else None
