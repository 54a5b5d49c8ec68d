"""The entry point that vLLM calls in each of its processes."""

import logging

from rdmad._errors import FailedPreconditionError

_log = logging.getLogger("rdmad")
_why_absent: str | None = "vLLM has not loaded it; add rdmad to VLLM_PLUGINS"


class _ToVllmsLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger = logging.getLogger("vllm.rdmad")
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


def register() -> None:
    global _why_absent
    if _why_absent is None:
        return
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        from rdmad.vllm import _hooks, _loader

        _hooks.install()
    except (ImportError, AttributeError) as error:  # A server that does not use rdmad must start.
        _why_absent = f"it does not fit this release ({error}); use one that its manual lists"
        logging.getLogger("vllm.rdmad").warning("rdmad's plug-in is off: %s", _why_absent)
        return
    _why_absent = None
    register_model_loader("rdmad")(_loader.Loader)
    WeightTransferEngineFactory.register_engine("rdmad", "rdmad.vllm._engine", "TransferEngine")
    _log.setLevel(logging.INFO)
    _log.addHandler(_ToVllmsLog())
    _log.propagate = False


def require() -> None:
    """Raises without the plug-in, since nothing would then clear the caches after an update."""
    if _why_absent is not None:
        raise FailedPreconditionError(f"an update needs rdmad's plug-in, and {_why_absent}")
