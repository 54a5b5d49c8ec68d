"""verl's own manager, registry and worker method. Threads take the place of Ray's actors."""

import asyncio
import concurrent.futures
import types
from unittest import mock

import pytest
from verl.checkpoint_engine import base
from verl.workers.config import CheckpointEngineConfig

from tests.frameworks.checkpoints import weights
from tests.python.helpers import same


class Worker:
    def __init__(self, manager):
        self.checkpoint_engine = base.CheckpointEngineRegistry.new(manager.backend, bucket_size=1)
        self.server_adapter = types.SimpleNamespace(update_weights=self._load)
        self.weights = None

    async def _load(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        self.weights = {name: tensor.clone() async for name, tensor in weights}


class Group:
    def __init__(self, threads, workers):
        self.threads, self.workers, self.world_size = threads, workers, len(workers)

    def execute_checkpoint_engine(self, method, **options):
        call = base.CheckpointEngineWorker.execute_checkpoint_engine
        return [
            self.threads.submit(call, worker, method[i], **{k: v[i] for k, v in options.items()})
            for i, worker in enumerate(self.workers)
        ]

    def update_weights(self, global_steps, mode=None):
        def update(worker):
            if mode is None:
                return base.CheckpointEngineWorker.update_weights(worker, global_steps)
            return worker.checkpoint_engine.send_weights(iter(worker.weights.items()), global_steps)

        return [self.threads.submit(asyncio.run, update(worker)) for worker in self.workers]


@pytest.mark.short
def test_the_manager_syncs_a_model(daemon, monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", str(daemon.socket))
    config = CheckpointEngineConfig(backend="rdmad", custom_backend_module="rdmad.verl")
    manager = base.CheckpointEngineManager(config, None, [])
    assert issubclass(manager.backend_cls, base.CheckpointEngine)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        monkeypatch.setattr(base.ray, "get", lambda calls: [call.result() for call in calls])
        monkeypatch.setattr(base, "RayClassWithInitArgs", mock.Mock())
        monkeypatch.setattr(
            base, "RayWorkerGroup", lambda worker_handles, **_: Group(threads, worker_handles)
        )
        manager.actor_wg = Group(threads, [Worker(manager), Worker(manager)])
        for step in range(3):
            manager.add_replicas([mock.AsyncMock(workers=[Worker(manager)])])
            state = weights("qwen3", step)
            for actor in manager.actor_wg.workers:
                actor.weights = state
            manager.update_weights(step)
            assert all(same(replica.workers[0].weights, state) for replica in manager.replicas)
