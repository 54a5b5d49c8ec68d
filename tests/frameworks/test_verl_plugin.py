"""The entry point, in the real verl, with no Ray cluster."""

import subprocess
import sys

import pytest

_PROGRAM = """
import asyncio, sys
from unittest import mock

import verl

assert "rdmad_verl_plugin" in sys.modules
assert "verl.workers.rollout.replica" not in sys.modules

from verl.checkpoint_engine import CheckpointEngineManager, base
from verl.workers.config import CheckpointEngineConfig
from verl.workers.rollout.replica import RolloutReplica


def server_class(backend):
    class Server:
        pass

    replica = mock.AsyncMock(server_class=base.ray.remote(Server), name_suffix="", nnodes=1)
    replica.config.name, replica.config.checkpoint_engine.backend = "vllm", backend
    starters = dict.fromkeys(["ResourcePoolManager", "RayWorkerGroup"], mock.MagicMock())
    with mock.patch.multiple("verl.workers.rollout.replica", **starters):
        asyncio.run(RolloutReplica.init_standalone(replica))
    replica.launch_servers.assert_awaited_once()
    return replica.server_class


update = CheckpointEngineManager.update_weights
CheckpointEngineManager(CheckpointEngineConfig(), None, [])
assert not hasattr(server_class("nccl"), "rdmad_stage")
assert "rdmad" not in sys.modules and CheckpointEngineManager.update_weights is update
assert not [finder for finder in sys.meta_path if "rdmad_verl" in type(finder).__module__]

ours = CheckpointEngineManager(CheckpointEngineConfig(backend="rdmad"), None, [])
assert issubclass(ours.backend_cls, base.CheckpointEngine) and ours.update_weights(1) == {}
assert hasattr(server_class("rdmad"), "rdmad_stage")

# A job with rollouts of both kinds has a second manager, which is still verl's own.
actors = mock.Mock()
with mock.patch.object(base.ray, "get"):
    CheckpointEngineManager(CheckpointEngineConfig(), actors, []).update_weights(3)
actors.update_weights.assert_called_once_with(global_steps=3, mode="naive")
"""


@pytest.mark.short
def test_the_plugin_loads_rdmad_only_for_a_job_that_chooses_it():
    subprocess.run([sys.executable, "-c", _PROGRAM], check=True)
