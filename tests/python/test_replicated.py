"""Every rank may push a DistributedDataParallel module, or the first alone (CURRENT)."""

import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import rdmad
from tests.python.helpers import raises
from tests.python.models import Net, computes_as
from tests.python.ranks import Ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


def train(socket, pushers, is_numbered):
    model, server = DistributedDataParallel(Net(0)), Net(0)
    with rdmad.connect(socket) as client:
        for step in (1, 2, 3):
            model.module.load_state_dict(Net(step).state_dict())
            model.module.shift += dist.get_rank()  # As BatchNorm's statistics differ.
            if dist.get_rank() in pushers:
                client.push("m", model, version=step if is_numbered else None)
            client.pull("m", server, version=step, timeout=10)
            assert computes_as(server, Net(step))
            dist.barrier()
        assert client.versions("m")[-1].version == 3


@pytest.mark.parametrize("is_numbered", [True, False])
@pytest.mark.parametrize("pushers", [(0, 1), (0,)], ids=str)
def test_the_first_replicas_weights_are_the_version(ranks, daemon, pushers, is_numbered):
    ranks.run(train, daemon.socket, pushers, is_numbered)


def push_in_other_ways(socket):
    rank, model = dist.get_rank(), DistributedDataParallel(Net(1))
    with rdmad.connect(socket) as client:
        handle = client.push("default", model)
        if rank == 1:
            with raises(rdmad.FailedPreconditionError, "first rank", "world_size="):
                handle.wait_committed()
            client.push("alone", model, rank=0).wait_committed()
        client.push("together", model, version=1, rank=rank, world_size=2).wait_committed()
        sharded = fsdp.fully_shard(Net(2), mesh=init_device_mesh("cpu", (2,)))
        client.push("mixed", nn.ModuleList([model, sharded]), version=1).wait_committed()


def test_a_later_replica_pushes_when_it_is_asked_to_or_has_shards(ranks, daemon, client):
    ranks.run(push_in_other_ways, daemon.socket)
    for name in ("default", "alone", "together"):
        client.pull(name, server := Net(0))
        assert computes_as(server, Net(1))
    client.pull("mixed", servers := nn.ModuleList([Net(0), Net(0)]))
    assert all(computes_as(servers[index], Net(index + 1)) for index in range(2))
