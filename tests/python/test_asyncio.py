import asyncio

import pytest
import torch

import rdmad
from tests.python.helpers import raises, same


def test_every_wait_has_an_awaitable_form(daemon):
    async def main():
        async with rdmad.connect(daemon.socket) as client:
            # More waits than a default executor has threads, so the push must not need one.
            pulls = [asyncio.create_task(client.pull_async("m", version=1)) for _ in range(40)]
            into = {"w": torch.zeros(4)}
            updates = client.subscribe("m", into)
            await asyncio.sleep(0.1)
            push = await client.push_async("m", tensors, version=1)
            await push.wait_committed_async()
            assert all(same(pulled, tensors) for pulled in await asyncio.gather(*pulls))
            await (await updates.wait_async()).install_async()
            assert same(into, tensors)
            async with client.stage("m") as staged:
                assert (await staged.wait_async()).version == 1
            with raises(rdmad.DeadlineExceededError, "version 2"):
                await client.pull_async("m", into, version=2, timeout=0.05)

    tensors = {"w": torch.randn(4)}
    asyncio.run(main())


def test_a_cancelled_wait_has_stopped_by_the_time_that_it_raises(client, daemon):  # WHOLE
    async def main():
        staged = client.stage("m", version=1)
        updates = client.subscribe("m")
        for wait in (client.pull_async("m", into), staged.wait_async(), updates.wait_async()):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(wait, 0.1)
        await client.push_async("m", {"w": torch.ones(4)})
        # Cancelling a wait cancels neither a stage nor a subscription.
        assert (await staged.wait_async()).version == (await updates.wait_async()).version == 1

    into = {"w": torch.zeros(4)}
    asyncio.run(main())
    assert not into["w"].any()


def test_a_cancelled_block_does_not_wait_for_the_other_ranks(daemon, capsys):
    async def train():
        async with rdmad.connect(daemon.socket) as client:
            await client.push_async("m", {"w": torch.ones(1)}, world_size=2, timeout=20)
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(train())
    assert "The client was closed" in capsys.readouterr().err
