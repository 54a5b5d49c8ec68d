"""Our side of verl's checkpoint engine, which does not need verl."""

import collections
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

import torch

import rdmad


class Transfers:
    """Every actor is handed the same whole tensors, so the first pushes them.

    verl repeats step numbers, and may give none. So the first actor numbers the versions, under a
    run label of its own, and the set-up calls tell the others.
    """

    def __init__(
        self, bucket_size: int, is_master: bool = False, model: str = "policy", timeout: float = 300
    ) -> None:
        self._model = model
        self._timeout = timeout
        self._own_run = f"verl-{uuid.uuid4().hex}"
        self._syncs = 0
        self._client: rdmad.Client | None = None
        self._sync: dict[str, Any] = {}
        self._pushes = False

    def prepare(self) -> dict[str, Any]:
        self._syncs += 1
        return {"run": self._own_run, "version": self._syncs}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        actors, rollouts = range(actor_wg_world_size), range(rollout_world_size)
        return (
            {"sync": [metadata[0] for _ in actors], "pushes": [rank == 0 for rank in actors]},
            {"sync": [metadata[0] for _ in rollouts]},
        )

    def init_process_group(self, sync: dict[str, Any], pushes: bool = False) -> None:
        self._sync, self._pushes = sync | {"timeout": self._timeout}, pushes

    def finalize(self) -> None:
        pass

    async def send_weights(
        self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None
    ) -> None:
        # The generator runs collectives, so every actor drains it, and on this thread.
        if not self._pushes:
            collections.deque(weights, maxlen=0)
            return
        notes = {} if global_steps is None else {"global_steps": str(global_steps)}
        pushed = self._connect().push(self._model, weights, metadata=notes, **self._sync)
        await pushed.wait_committed_async()

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, Any]]:
        """Yields nothing until the whole version is on this node, and checked."""
        async with self._connect().stage(self._model, **self._sync) as staged:
            await staged.wait_async()
            for name, tensor in staged._map("torch").items():
                yield name, tensor.cuda() if torch.cuda.is_available() else tensor
            staged._confirm(is_ending=True)

    def _connect(self) -> rdmad.Client:
        self._client = self._client or rdmad.connect()
        return self._client
