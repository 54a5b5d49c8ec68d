"""One worker of a server that is running."""

import logging
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group

import rdmad
from rdmad._serving.updater import Request, Updater
from rdmad.vllm._connection import worker_client
from rdmad.vllm._model import ServingModel

_log = logging.getLogger("vllm.rdmad")


class Rank:
    """If staging fails, it does on every rank, and the call to the server fails.

    vLLM's multiprocess executor stops reading answers at the first error, and takes the rest for
    answers to its next call. So there only the last rank raises.
    """

    def __init__(self, model: Any, vllm_config: Any, device: Any) -> None:
        self._updater = Updater(ServingModel(model, vllm_config, device), worker_client)
        is_last = get_tp_group().is_last_rank and get_pp_group().is_last_rank
        self._raises = is_last or vllm_config.parallel_config.distributed_executor_backend != "mp"

    def stage(self, request: Request, *, wait: bool) -> bool:
        try:
            return self._updater.stage(request, wait=wait)
        except Exception as error:
            if self._raises:
                raise
            _log.error("%s", error)
            return False

    def install(self, request: Request) -> rdmad.PullReport | None:
        if not self.stage(request, wait=True):
            return None
        report = self._updater.install(request)
        _log.info("Loaded version %d, from %d bytes", report.version, report.bytes)
        return report

    def close(self) -> None:
        self._updater.close()
