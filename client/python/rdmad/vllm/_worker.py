"""For --worker-extension-cls, which needs no weight-transfer API."""

import dataclasses
from typing import Any

from rdmad._serving.updater import Request
from rdmad.vllm._rank import Rank


class WorkerExtension:
    """Methods for `collective_rpc`. Both take `model`, `version`, `run`, `strict` and `timeout`."""

    def rdmad_stage(self, **options: Any) -> bool:
        """Starts to fetch a version, unless it has. Returns whether every rank is ready."""
        return _rank_of(self).stage(Request(**options), wait=False)

    def rdmad_install(self, **options: Any) -> dict[str, Any]:
        """Loads a version, and returns the fields of this rank's PullReport."""
        report = _rank_of(self).install(Request(**options))
        return dataclasses.asdict(report) if report else {}


def _rank_of(worker: Any) -> Rank:
    if not hasattr(worker, "_rdmad"):
        worker._rdmad = Rank(worker.model_runner.get_model(), worker.vllm_config, worker.device)
    rank: Rank = worker._rdmad
    return rank
