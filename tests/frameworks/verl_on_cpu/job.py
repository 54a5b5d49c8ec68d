"""The driver of a verl job, put together as verl's asynchronous trainers do it."""

import asyncio
import importlib
import itertools
import os
import tempfile
import time
import uuid
import warnings

import hydra
import ray
from verl.checkpoint_engine import CheckpointEngineManager
from verl.experimental.separation.engine_workers import DetachActorWorker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.single_controller.ray.base import create_colocated_worker_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import get_rollout_replica_class

from tests.frameworks.reference import PROMPT

from . import probes

_ON_A_CPU = [
    "model.use_remove_padding=false",
    "model.enable_gradient_checkpointing=false",
    "+model.override_config.attn_implementation=eager",
    "actor.ppo_micro_batch_size_per_gpu=1",
    "actor.optim.lr=0.01",
    "actor.optim.weight_decay=1",  # So a step changes even the embeddings that it has not used.
    "actor.optim.total_training_steps=100",
    "rollout.log_prob_micro_batch_size_per_gpu=1",
    "rollout.enforce_eager=true",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=1024",
    "rollout.max_model_len=512",
    "rollout.max_num_seqs=4",
    "rollout.max_num_batched_tokens=512",
]


def _in_section(*settings):
    """Puts `actor_rollout_ref.` before each, behind any plus signs."""
    bare = (setting.lstrip("+") for setting in settings)
    return [s.replace(b, f"actor_rollout_ref.{b}") for s, b in zip(settings, bare, strict=True)]


class Job:
    def __init__(self, engine, rollout_socket, *actor_sockets):
        os.environ["RDMAD_SOCKET"] = rollout_socket
        self._sockets = actor_sockets
        self._server = importlib.import_module(f"{__package__}.{engine}_server")
        self._scratch = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")
        # Ray would take it for the machine's list of GPUs, and vLLM needs it empty.
        hidden = {"CUDA_VISIBLE_DEVICES": os.environ.pop("CUDA_VISIBLE_DEVICES")}
        ray.init(
            address="local",
            num_cpus=64,
            num_gpus=16,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=self._scratch.name,
            _system_config={"enable_worker_prestart": False},
        )
        os.environ |= hidden
        self._replica_ranks = itertools.count()
        self._config = self._actors = self._manager = None
        self._replicas, self._requests = [], []

    def close(self):
        self.remove_replicas()
        ray.shutdown()
        self._scratch.cleanup()

    def configure(self, folder, overrides, settings=()):
        """The actors load the model afresh, and replicas that run stay as they are.

        Args:
            overrides: As on verl's command line.
            settings: More of those, within `actor_rollout_ref`.
        """
        more = _in_section(f"model.path={folder}", *_ON_A_CPU, *self._server.SETTINGS, *settings)
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            root = hydra.compose("ppo_trainer", [*overrides, *more])
        self._config = root.actor_rollout_ref
        self._actors = self._actors or self._start_actors()
        self.on_actors(probes.rebuild, self._config, self._sockets)
        if self._config.actor.strategy == "megatron":
            self.on_actors(probes.prepare_megatron)
        self._actors.init_model()
        engine = omega_conf_to_dataclass(self._config.rollout.checkpoint_engine)
        self._manager = CheckpointEngineManager(engine, self._actors, list(self._replicas))

    def add_replica(self):
        rollout = self._config.rollout
        replica = get_rollout_replica_class(rollout.name)(
            replica_rank=next(self._replica_ranks), config=rollout, model_config=self._config.model
        )
        replica.server_class = ray.remote(self._server.Server)
        asyncio.run(replica.init_standalone())
        self._replicas.append(replica)
        self._manager.add_replicas([replica])

    def remove_replicas(self, count=None):
        """The oldest, or all."""
        for replica in self._replicas[:count]:
            self._manager.remove_replicas([replica])
            self._replicas.remove(replica)
            ray.get(replica.servers[0].shut_down.remote())
            for actor in (*replica.servers, *replica.workers):
                ray.kill(actor)
            for group in replica.resource_pool.pgs:
                ray.util.remove_placement_group(group)

    def sync(self, global_steps):
        """Returns verl's figures, with the call's seconds and rdmad's warnings."""
        began = time.monotonic()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            figures = self._manager.update_weights(global_steps)
        ours = [str(w.message) for w in caught if w.category.__module__.startswith("rdmad")]
        return figures | {"seconds": time.monotonic() - began, "warnings": ours}

    def on_actors(self, probe, *arguments):
        def call(host):
            return probe(host.worker_dict["actor"], *arguments)

        return ray.get([actor.__ray_call__.remote(call) for actor in self._actors.workers])

    def on_server(self, method, *arguments):
        """Of the newest replica, as answers are."""
        return ray.get(getattr(self._replicas[-1].servers[0], method).remote(*arguments))

    def begin_answer(self, tokens):
        sampling = {"temperature": 0, "logprobs": True, "ignore_eos": True, "max_tokens": tokens}
        server = self._replicas[-1].servers[0]
        self._requests.append(server.generate.remote(PROMPT, sampling, uuid.uuid4().hex))

    def end_answer(self):
        return ray.get(self._requests.pop(0)).model_dump()

    def _start_actors(self):
        worker = RayClassWithInitArgs(ray.remote(DetachActorWorker), self._config, role="actor")
        group = RayWorkerGroup(
            RayResourcePool([len(self._sockets)], max_colocate_count=1),
            create_colocated_worker_cls({"actor": worker}),
            device_name="cpu",
            # Not SGLang's patches, beside which transformers loads a model with no rotary table.
            worker_env={"VERL_USE_EXTERNAL_MODULES": f"{__package__}.platform"},
        )
        return group.spawn(["actor"])["actor"]
