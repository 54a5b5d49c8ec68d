"""For --worker-extension-cls, which needs no weight-transfer API."""

import dataclasses
from typing import Any

from rdmad._serving.updater import Request, Updater
from rdmad.vllm._model import ServingModel


class WorkerExtension:
    """Methods for `collective_rpc`. Both take `model`, `version`, `run`, `strict` and `timeout`."""

    def rdmad_stage(self, **options: Any) -> bool:
        """Starts to fetch a version, unless it has. Returns whether every rank is ready."""
        return _updater_of(self).stage(Request(**options), wait=False)

    def rdmad_install(self, **options: Any) -> dict[str, Any]:
        """Loads a version, and returns the fields of this rank's PullReport."""
        return dataclasses.asdict(_updater_of(self).install(Request(**options)))


def _updater_of(worker: Any) -> Updater:
    if not hasattr(worker, "_rdmad_updater"):
        model = ServingModel(worker.model_runner.get_model(), worker.vllm_config, worker.device)
        worker._rdmad_updater = Updater(model)
    updater: Updater = worker._rdmad_updater
    return updater
