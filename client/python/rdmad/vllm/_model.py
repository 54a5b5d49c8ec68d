"""A vLLM model, as the updater sees it while it is being loaded for the first time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm import distributed

from rdmad._serving.checkpoint import find_folder
from rdmad._serving.engine import Engine

# vLLM gives a loaded draft these tensors of its target, unless the draft's checkpoint has them.
_MAYBE_THE_TARGETS = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")
_KV_SCHEMES = ("kv_cache_scheme", "kv_cache_quant_algo")
# Slots that vLLM widens to fp32. Listed by family, since other families publish them in fp32.
_WIDENED = {"glm4_moe": ".mlp.gate.weight", "qwen3_next": ".A_log"}


def replica_groups() -> list[Any]:
    """Returns the process groups that together span the workers of one engine."""
    groups = distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_pp_group()
    return [group.cpu_group for group in groups]


class Model(Engine):
    def __init__(self, model: Any, model_config: Any, *groups: Any, is_draft: bool = False) -> None:
        super().__init__(model, *groups)
        self.model_config = model_config
        self.folder: Path | None = find_folder(model_config.model, model_config.revision)
        self._is_draft = is_draft

    def is_required(self, name: str) -> bool:
        if name.endswith((".k_scale", ".v_scale")):
            scheme = getattr(self.model_config.hf_config, "quantization_config", None) or {}
            return any(scheme.get(key) for key in _KV_SCHEMES)
        if self._is_draft and name.endswith(_MAYBE_THE_TARGETS):
            return False
        return super().is_required(name)

    def published_dtype(self, name: str) -> Any | None:
        widened = _WIDENED.get(self.model_config.hf_config.model_type, ())
        return self.model_config.dtype if name.endswith(widened) else None

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        # Unwrap vLLM's loaders that count and convert what arrives. A rehearsal must not run them.
        with contextlib.ExitStack() as undo:
            for tensor in self.slots().values():
                loader: Any = getattr(tensor, "weight_loader", None)
                while getattr(loader, "__name__", "") == "online_process_loader":
                    undo.callback(setattr, tensor, "weight_loader", loader)
                    loader = tensor.weight_loader = loader.__wrapped__
            yield


class NewModel(Model):
    """A model at its first load.

    Everything goes through its loader, which may set up later loads.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Slots on the meta device are quantised as they load, so they cannot be verified.
        self._on_meta = {name for name, slot in self.slots().items() if slot.is_meta}

    def destinations(self) -> dict[str, Any]:
        return {}

    def kept_as_loaded(self) -> dict[str, Any]:
        return {name: slot for name, slot in self.slots().items() if name not in self._on_meta}
