"""The entry point that vLLM calls in each of its processes."""

import contextlib
import functools


@functools.cache
def register() -> None:
    # An older release lacks one or both, and still has the worker extension.
    with contextlib.suppress(ImportError):
        from vllm.model_executor.model_loader import register_model_loader

        from rdmad.vllm._loader import Loader

        register_model_loader("rdmad")(Loader)
    with contextlib.suppress(ImportError):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine("rdmad", "rdmad.vllm._engine", "TransferEngine")
