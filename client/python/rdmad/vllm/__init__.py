"""The `rdmad` weight-transfer engine and load format of vLLM. docs/vllm.md is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rdmad.vllm._trainer import TrainerInitInfo
    from rdmad.vllm._worker import WorkerExtension

__all__ = ["TrainerInitInfo", "WorkerExtension"]

_MODULES = {"TrainerInitInfo": "_trainer", "WorkerExtension": "_worker"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
