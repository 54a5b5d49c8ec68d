"""Our side of the verl engine, called in the order in which verl's manager calls it."""

import asyncio

import torch

from rdmad._verl import Transfers
from tests.python.helpers import same


def sync(actors, rollouts, state, step):
    metadata = [engine.prepare() for engine in actors + rollouts]
    topology = Transfers.build_topology(len(actors), len(rollouts), metadata)
    for engines, options in zip((actors, rollouts), topology, strict=True):
        for rank, engine in enumerate(engines):
            engine.init_process_group(**{name: values[rank] for name, values in options.items()})
    streams = [iter(state.items()) for _ in actors]

    async def receive(engine):
        return {name: tensor.cpu().clone() async for name, tensor in engine.receive_weights(step)}

    async def run():
        sends = [actor.send_weights(s, step) for actor, s in zip(actors, streams, strict=True)]
        return await asyncio.gather(*map(receive, rollouts), *sends)

    received = asyncio.run(run())[: len(rollouts)]
    assert not any(list(stream) for stream in streams)
    for engine in actors + rollouts:
        engine.finalize()
    return received


def test_steps_may_repeat_or_be_absent_and_either_side_may_be_new(daemon, monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", str(daemon.socket))
    actors, rollouts = [Transfers(1), Transfers(1)], [Transfers(1)]
    for round_, step in enumerate([0, 0, None, 7, 3]):
        if round_ == 3:
            rollouts.append(Transfers(1))
        if round_ == 4:
            actors = [Transfers(1)]
        embedding = torch.randn(64, 8)
        state = {"embed": embedding, "w": torch.randn(8).bfloat16(), "head": embedding}
        assert all(same(got, state) for got in sync(actors, rollouts, state, step))
