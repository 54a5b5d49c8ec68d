"""Registers the `rdmad` checkpoint engine with verl. docs/verl.md is the guide."""

from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from rdmad._verl import Transfers

__all__: list[str] = []


@CheckpointEngineRegistry.register("rdmad")
class _Engine(Transfers, CheckpointEngine):
    pass
