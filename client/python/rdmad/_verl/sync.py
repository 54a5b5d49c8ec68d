"""One sync, as verl's driver runs it. Generation stops only for the install."""

import asyncio
import time
import warnings
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from rdmad._errors import FailedPreconditionError, FallbackWarning
from rdmad._serving.request import Request
from rdmad._verl.actors import Form
from rdmad._verl.options import Options, serves_adapter

# In this mode an actor passes its training engine to the checkpoint engine, and gathers nothing.
_WITH_THE_ENGINE = "delta_sharded"


async def sync(
    manager: Any, global_steps: int | None, gathering_sync: Callable[[], Awaitable[Any]]
) -> Any:
    """Runs one sync, and returns metrics for verl to log.

    Args:
        manager: verl's `CheckpointEngineManager`.
        gathering_sync: verl's own sync, which sends whole tensors to its own loaders.
    """
    options = Options.of(manager.config)
    replicas = list(manager.replicas)  # A replica added meanwhile waits for the next sync.
    if not replicas:
        return {}
    form = Form.of(replicas[0].config, replicas[0].model_config)
    if obstacle := await _find_obstacle(replicas):
        if serves_adapter(replicas[0].model_config):
            raise FailedPreconditionError(
                f"verl must gather the weights, since {obstacle}; it would then send no LoRA "
                "adapter, so set actor_rollout_ref.model.lora.merge=true"
            )
        if not options.gather:
            message = f"verl gathers the weights, and stops generating meanwhile, since {obstacle}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        return await gathering_sync()

    began = time.monotonic()
    request = await _push(manager.actor_wg, options, form, global_steps)
    pushed = time.monotonic()
    servers = [server for replica in replicas for server in replica.servers]
    await _all(server.rdmad_stage.remote(request) for server in servers)
    staged = time.monotonic()
    await _all(replica.abort_all_requests() for replica in replicas)
    # After a failure the replicas stay stopped, since they may have different versions.
    await _all(server.rdmad_install.remote(request, global_steps) for server in servers)
    await _all(replica.resume_generation() for replica in replicas)
    return {
        "rdmad/push_seconds": pushed - began,
        "rdmad/fetch_seconds": staged - pushed,
        "rdmad/pause_seconds": time.monotonic() - staged,
    }


async def _find_obstacle(replicas: list[Any]) -> str | None:
    """Returns why some replica cannot load its own slices, or None."""
    for replica in replicas:
        if replica.rollout_mode.value != "standalone":
            raise FailedPreconditionError(
                "these rollouts share their actors' GPUs, where verl copies the weights itself; "
                "set checkpoint_engine.backend=naive, or give the rollouts GPUs of their own"
            )
        if replica.config.name not in ("vllm", "sglang"):
            return f"rdmad has no adapter for {replica.config.name}"
        if not hasattr(replica.servers[0], "rdmad_obstacle"):
            return "verl has not loaded rdmad's plug-in; add rdmad to VERL_USE_EXTERNAL_PLUGINS"
    obstacles = await _all(replica.servers[0].rdmad_obstacle.remote() for replica in replicas)
    return next(filter(None, obstacles), None)


async def _push(actors: Any, options: Options, form: Form, global_steps: int | None) -> Request:
    """Makes the actors push, and returns the servers' request once the version has committed."""
    count = actors.world_size
    served = (await _all(actors.execute_checkpoint_engine(["prepare"] * count)))[0]
    await _all(
        actors.execute_checkpoint_engine(
            method=["init_process_group"] * count, sync=[served] * count, form=[form] * count
        )
    )
    await _all(actors.update_weights(global_steps=global_steps, mode=_WITH_THE_ENGINE))
    return Request(model=options.model, timeout=options.timeout, **served)


async def _all(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*calls)
