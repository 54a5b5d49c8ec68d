"""The implementation of the checkpoint engine. It does not import verl."""

import uuid
from collections.abc import AsyncIterator
from typing import Any

import torch

from rdmad._push import PushHandle
from rdmad._serving.connection import Connection
from rdmad._verl.actors import Actor, Form, push_gathered
from rdmad._verl.options import Options


class Transfers:
    """One exists in each actor and, when verl gathers the weights, beside each rollout rank.

    verl repeats step numbers, and may give none. So the first actor numbers the versions, under a
    run label of its own, and verl's set-up calls pass the number to the others.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        self._options = Options.read(options)
        self._own_run = f"verl-{uuid.uuid4().hex}"
        self._syncs = 0
        self._connection = Connection()
        self._sync: dict[str, Any] = {}
        self._pushes = False
        self._form: Form | None = None
        self._actor: Actor | None = None

    def prepare(self) -> dict[str, Any]:
        self._syncs += 1
        return {"run": self._own_run, "version": self._syncs}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """When verl gathers, every actor gets the same tensors, so only the first pushes."""
        actors, rollouts = range(actor_wg_world_size), range(rollout_world_size)
        return (
            {"sync": [metadata[0] for _ in actors], "pushes": [rank == 0 for rank in actors]},
            {"sync": [metadata[0] for _ in rollouts]},
        )

    def init_process_group(
        self, sync: dict[str, Any], pushes: bool = False, form: Form | None = None
    ) -> None:
        """With `form`, `send_weights` will be given the training engine in place of tensors."""
        self._sync = sync | {"model": self._options.model, "timeout": self._options.timeout}
        self._pushes, self._form = pushes, form

    def finalize(self) -> None:
        pass

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        """Pushes on the calling thread, because reading the weights may run collectives."""
        notes = {} if global_steps is None else {"global_steps": str(global_steps)}

        def push(tensors: Any, **options: Any) -> PushHandle:
            client = self._connection.client()
            return client.push(tensors=tensors, metadata=notes, **self._sync, **options)

        if self._form is None:
            pushed = push_gathered(push, weights, is_first=self._pushes)
        else:
            self._actor = self._actor or Actor(weights, self._form)
            pushed = self._actor.push(push)
        if pushed is not None:
            await pushed.wait_committed_async()

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, Any]]:
        """Yields nothing until the whole version is on this node, and checked."""
        async with self._connection.client().stage(**self._sync) as staged:
            await staged.wait_async()
            for name, tensor in staged._map("torch").items():
                yield name, tensor.cuda() if torch.cuda.is_available() else tensor
            staged._confirm(is_ending=True)
