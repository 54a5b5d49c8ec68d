"""The manual's blocks that need the ranks of torch.distributed."""

import asyncio
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rdmad
import rdmad.torchstore as ts
from rdmad.torchstore._store import forget
from tests.docs.examples import example
from tests.python.helpers import same
from tests.python.models import Net, computes_as, output
from tests.python.ranks import Ranks
from tests.system.helpers import eventually


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


def use(socket):
    os.environ["RDMAD_SOCKET"] = str(socket)


@pytest.fixture
def ranks(two_ranks, daemon):
    two_ranks.run(use, daemon.socket)
    return two_ranks


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def add_one(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1


def train(wrap):
    model = wrap(Net(1))
    loop = example("docs/trainers.md", "train_step()")
    loop.run(model=model, steps=3, train_step=lambda: add_one(model))


@pytest.mark.parametrize("wrap", [None, nn.parallel.DistributedDataParallel, sharded])
def test_a_training_loop(ranks, client, wrap):
    if wrap:
        ranks.run(train, wrap)
    else:
        train(lambda model: model)
    expected = Net(1)
    for _ in range(3):
        add_one(expected)
    assert same(client.pull("policy", version=3), expected.bfloat16().state_dict())


def layers(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


def own_stage():
    """A slice of a Sequential keeps the whole's names."""
    return layers(1)[2 * dist.get_rank() :][:2]


def push_a_stage():
    with rdmad.connect() as client:
        push = example("docs/trainers.md", 'push("policy", stage')
        push.run(torch=torch, client=client, stage=own_stage(), step=1)


def test_pipeline_stages(ranks, client):
    ranks.run(push_a_stage)
    assert same(client.pull("policy", version=1), layers(1).state_dict())


def switch_together():
    model, rank = sharded(Net(2)), dist.get_rank()
    switch = example("docs/python.md", "broadcast")
    with rdmad.connect() as client, client.subscribe("policy", into=model) as updates:

        def has_switched():
            names = switch.run(torch=torch, updates=updates, rank=rank, device="cpu")
            assert computes_as(model, Net(1 if names["has_update"] else 2))
            return bool(names["has_update"])

        assert not has_switched()
        if rank == 0:
            client.push("policy", Net(1))
        eventually(has_switched)
    return output(model).tolist()


def test_a_sharded_servers_ranks_switch_together(ranks):
    for logits in ranks.run(switch_together):
        torch.testing.assert_close(torch.tensor(logits), output(Net(1)))


def publish_through_torchstore(block):
    block.run(ts=ts, stage=own_stage())


def test_torchstores_publishers_and_requesters(ranks):
    publisher, requester = example("docs/torchstore.md", "RankRole.PUBLISHER").paragraphs()
    server = layers(2)
    try:
        ranks.run(publish_through_torchstore, publisher)
        requester.run(ts=ts, model=server)
    finally:
        ranks.run(forget, "TorchStore")
        asyncio.run(ts.shutdown())
    assert same(server.state_dict(), layers(1).state_dict())
