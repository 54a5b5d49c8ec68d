"""For --worker-extension-cls, which needs no weight-transfer API."""

from typing import Any

from rdmad.vllm import _plugin
from rdmad.vllm._rank import Rank


class WorkerExtension:
    """Methods for `collective_rpc`. Both take the options that docs/serving.md lists."""

    def rdmad_stage(self, **options: Any) -> bool:
        """Starts to fetch a version, if needed. Returns whether every rank is ready to install."""
        return Rank.of_worker(self).stage(options, wait=False)

    def rdmad_install(self, **options: Any) -> dict[str, Any]:
        """Loads a version, and returns the fields of this rank's PullReport."""
        _plugin.require()
        return Rank.of_worker(self).install(options)
