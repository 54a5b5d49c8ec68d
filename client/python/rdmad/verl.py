"""Gives verl the `rdmad` checkpoint engine. docs/verl.md is the guide."""

import functools
from typing import Any

from verl.checkpoint_engine import (
    CheckpointEngine,
    CheckpointEngineManager,
    CheckpointEngineRegistry,
)
from verl.utils.ray_utils import auto_await

from rdmad._verl.sync import sync
from rdmad._verl.transfers import Transfers

__all__: list[str] = []

_verls_update = CheckpointEngineManager.update_weights.__wrapped__


@CheckpointEngineRegistry.register("rdmad")
class _Engine(Transfers, CheckpointEngine):
    pass


@functools.wraps(_verls_update)
async def _update_weights(manager: Any, global_steps: int | None = None) -> Any:
    """Replaces verl's method, which stops generation before anything is sent and has no hook."""
    usual = functools.partial(_verls_update, manager, global_steps)
    return await (sync(manager, global_steps, usual) if manager.backend == "rdmad" else usual())


CheckpointEngineManager.update_weights = auto_await(_update_weights)
