"""What rdmad adds to verl's rollout servers, which are Ray actors, one for each node of a replica.

The engines' adapters do the work. Only a replica's first node has an engine to call.
"""

import asyncio
import dataclasses
import time
from typing import Any
from urllib.parse import urlencode

import ray
import torch

from rdmad._arguments import seconds
from rdmad._errors import AbortedError, DeadlineExceededError, FailedPreconditionError
from rdmad._serving.request import Request
from rdmad._verl.options import SETTING, Options, serves_adapter
from rdmad.vllm import _plugin

_POLL_SECONDS = 0.02  # Each poll delays one of vLLM's steps.
_EXTENSION = "rdmad._verl.vllm_worker.Extension"


def extend_servers(replica: Any) -> None:
    """Adds rdmad's methods to a replica's servers. Call it before the replica starts them."""
    if extension := {"vllm": _Vllm, "sglang": _Sglang}.get(replica.config.name):
        usual = replica.server_class.__ray_actor_class__
        replica.server_class = ray.remote(type(usual.__name__, (extension, usual), {}))


class _Server:
    config: Any
    model_config: Any
    node_rank: int
    global_steps: int | None

    async def launch_server(self, *args: Any, **kwargs: Any) -> None:
        if self.rdmad_obstacle() is None:
            if serves_adapter(self.model_config):
                self._load_frozen_weights()
            self._prepare_engine()
        await super().launch_server(*args, **kwargs)  # type: ignore[misc]

    def rdmad_obstacle(self) -> str | None:
        """Returns why verl's own loader must update this server, or None if rdmad can."""
        config = self.config
        if Options.of(config.checkpoint_engine).gather:
            return f"{SETTING}.gather is set"
        if (config.qat or {}).get("enable") or config.quantization not in (None, "fp8"):
            return "only verl can quantise the weights as these rollouts hold them"
        if getattr(self.model_config.hf_config, "quantization_config", None):
            return "the model's checkpoint is quantised, and only verl can do that again"
        if torch.version.hip or hasattr(torch, "npu"):
            return "rdmad's adapters do not update servers on ROCm or an NPU"
        return None

    async def rdmad_stage(self, request: Request) -> None:
        """Returns once every rank has its slices. Generation continues, even after a refusal."""
        if self.node_rank == 0 and not serves_adapter(self.model_config):
            try:
                await self._stage(request)
            except Exception as error:
                raise AbortedError(
                    f"a rollout server cannot take the new weights: {error}. If it refuses this "
                    f"model, +{SETTING}.gather=true uses verl's own loader"
                ) from error

    async def rdmad_install(self, request: Request, global_steps: int | None) -> None:
        """Installs the staged version. Generation must have been stopped."""
        if self.node_rank == 0:
            install = self._swap_adapter if serves_adapter(self.model_config) else self._install
            await install(request)
        if global_steps is not None:
            self.global_steps = global_steps

    def _load_frozen_weights(self) -> None:
        """Makes the server load its base weights from files, since only the adapter is pushed.

        By default verl starts a server on random weights.
        """
        if self.config.quantization is not None:
            raise FailedPreconditionError(
                "a quantised rollout cannot load the weights under its LoRA adapter from the "
                "model's files; set actor_rollout_ref.model.lora.merge=true"
            )
        if "dummy" in self.config.load_format:
            self.config.load_format = "auto"

    def _engine_arguments(self) -> dict[str, Any]:
        """Returns the user's engine arguments, which verl passes on."""
        return dict(self.config.engine_kwargs.get(self.config.name) or {})

    def _set_engine_argument(self, name: str, value: Any) -> None:
        own = {self.config.name: self._engine_arguments() | {name: value}}
        self.config.engine_kwargs = {**self.config.engine_kwargs, **own}

    def _prepare_engine(self) -> None:
        raise NotImplementedError

    async def _stage(self, request: Request) -> None:
        raise NotImplementedError

    async def _install(self, request: Request) -> None:
        raise NotImplementedError

    async def _swap_adapter(self, request: Request) -> None:
        raise NotImplementedError


class _Vllm(_Server):
    engine: Any

    def rdmad_obstacle(self) -> str | None:
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        try:
            _plugin.require()
        except FailedPreconditionError as error:
            return str(error)
        arguments = self._engine_arguments()
        if arguments.get("enable_eplb"):
            return "rdmad's adapter does not update vLLM under EPLB"
        if arguments.get("worker_extension_cls") not in (None, _EXTENSION):
            return "the job has a worker_extension_cls of its own"
        return super().rdmad_obstacle()

    def _prepare_engine(self) -> None:
        self._set_engine_argument("worker_extension_cls", _EXTENSION)

    async def _stage(self, request: Request) -> None:
        # vLLM's own call would give only the answer of the first data-parallel engine.
        client = self.engine.engine_core
        call = "collective_rpc", "rdmad_stage", None, (), dataclasses.asdict(request)
        deadline = time.monotonic() + seconds(request.timeout)
        while time.monotonic() < deadline:
            asked = (client._call_utility_async(*call, engine=e) for e in client.core_engines)
            if all(map(all, await asyncio.gather(*asked))):
                return
            await asyncio.sleep(_POLL_SECONDS)
        raise DeadlineExceededError(
            f"it has not arrived in {request.timeout:g} s; see that this node's daemon has joined "
            "those of the actors"
        )

    async def _install(self, request: Request) -> None:
        await self.engine.collective_rpc("rdmad_install", kwargs=dataclasses.asdict(request))

    async def _swap_adapter(self, request: Request) -> None:
        from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, VLLM_LORA_NAME
        from vllm.lora.request import LoRARequest

        query = urlencode({"run": request.run, "timeout": request.timeout})
        path = f"rdmad://{request.model}/{request.version}?{query}"
        await self.engine.add_lora(LoRARequest(VLLM_LORA_NAME, VLLM_LORA_INT_ID, path))


class _Sglang(_Server):
    tokenizer_manager: Any
    _is_asleep = False

    async def sleep(self) -> None:
        await super().sleep()  # type: ignore[misc]
        self._is_asleep = True

    async def wake_up(self) -> None:
        await super().wake_up()  # type: ignore[misc]
        self._is_asleep = False

    async def rdmad_install(self, request: Request, global_steps: int | None) -> None:
        """Wakes a sleeping server first, as verl's own sync does. Trainers rely on that."""
        if self._is_asleep and self.config.free_cache_engine:
            await self.wake_up()
        await super().rdmad_install(request, global_steps)

    def _prepare_engine(self) -> None:
        from rdmad.sglang import LOAD_FORMAT

        loaders = self._engine_arguments().get("custom_weight_loader") or ()
        self._set_engine_argument("custom_weight_loader", [*loaders, LOAD_FORMAT])

    async def _stage(self, request: Request) -> None:
        await self._order(request, install=False, wait=True)

    async def _install(self, request: Request) -> None:
        await self._order(request)

    async def _swap_adapter(self, request: Request) -> None:
        from verl.workers.rollout.sglang_rollout.utils import SGLANG_LORA_NAME

        await self._order(request, lora=SGLANG_LORA_NAME)

    async def _order(self, request: Request, **options: Any) -> None:
        from rdmad.sglang._front import order

        await order(self.tokenizer_manager, dataclasses.asdict(request) | options)
