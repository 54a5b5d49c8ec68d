"""--load-format rdmad."""

import contextlib
import dataclasses
import logging
from typing import Any

from vllm.distributed import get_dp_group
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

import rdmad
from rdmad._serving.updater import Request, Updater
from rdmad.vllm._connection import worker_client
from rdmad.vllm._model import NewModel

_log = logging.getLogger("vllm.rdmad")
_TRIES = 3


class Loader(BaseModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        options = load_config.model_loader_extra_config or {}
        # Nothing else would fill what a version lacks.
        known = {field.name for field in dataclasses.fields(Request)} - {"strict"}
        if unknown := set(options) - known:
            raise rdmad.InvalidArgumentError(
                f"--model-loader-extra-config has {sorted(unknown)}; give some of {sorted(known)}"
            )
        self._request = Request(**options)

    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: Any, model_config: Any) -> None:
        # Experts may be spread over data-parallel ranks, which must then start from one version.
        engine = NewModel(model, get_dp_group().cpu_group)
        with contextlib.closing(Updater(engine, worker_client)) as updater:
            for _ in range(_TRIES - 1):
                # The trainer goes on, so the newest may change or retire while the ranks look.
                with contextlib.suppress(rdmad.AbortedError, rdmad.NotFoundError):
                    updater.stage(self._request, wait=True)
                    break
            report = updater.install(self._request)
        _log.info("Loaded version %d, from %d bytes", report.version, report.bytes)
