"""Modules on real ranks. After an install, the next forward pass has the new weights (CURRENT)."""

import asyncio
import functools
import unittest.mock
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rdmad
from rdmad import _destination
from tests.python.helpers import commit, raises, same
from tests.python.models import TOKENS, Fused, Net, computes_as, output, with_float8
from tests.python.ranks import Ranks
from tests.system.helpers import eventually

SIZE = 4
Invalid = rdmad.InvalidArgumentError
Strategy = fsdp.ShardingStrategy


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(SIZE, tmp_path_factory.mktemp("ranks") / "store") as started:
        started.run(warnings.simplefilter, "ignore")
        yield started


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def fsdp2(model, shape=(SIZE,), **options):
    options.setdefault("mesh", mesh(*shape))
    fsdp.fully_shard(model.blocks[0], **options)
    return fsdp.fully_shard(model, **options)


def fsdp2_with_tp(model):
    for block in model.blocks:
        parallelize_module(
            block, mesh(2, 2)["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
        )
    return fsdp2(model, mesh=mesh(2, 2)["outer"])


def fsdp1(model, **options):
    wrap = functools.partial(
        fsdp.FullyShardedDataParallel, device_id=torch.device("cpu"), **options
    )
    model.blocks[0] = wrap(checkpoint_wrapper(model.blocks[0]))
    return wrap(model)


LAYOUTS = {
    "fsdp2": lambda seed: fsdp2(Net(seed)),
    "fsdp2, hybrid": lambda seed: fsdp2(Net(seed), (2, 2)),
    "fsdp2, partly gathered": lambda seed: fsdp2(Net(seed), reshard_after_forward=2),
    "fsdp2, mixed": lambda seed: fsdp2(
        Net(seed), mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16)
    ),
    "fsdp2, tp": lambda seed: fsdp2_with_tp(Net(seed)),
    "fsdp1": lambda seed: fsdp1(Net(seed)),
    "fsdp1, original": lambda seed: fsdp1(Net(seed), use_orig_params=True),
    "fsdp1, left gathered": lambda seed: fsdp1(
        Net(seed), use_orig_params=True, sharding_strategy=Strategy.SHARD_GRAD_OP
    ),
    "fsdp1, hybrid": lambda seed: fsdp1(
        Net(seed), device_mesh=mesh(2, 2), sharding_strategy=Strategy.HYBRID_SHARD
    ),
    "fsdp1, mixed": lambda seed: fsdp1(
        Net(seed), mixed_precision=fsdp.MixedPrecision(torch.bfloat16)
    ),
}


def sync(socket, layout):
    trainer, server = LAYOUTS[layout](1), LAYOUTS[layout](2)
    expected, old = output(trainer), output(server)  # These leave the roots gathered.
    with rdmad.connect(socket) as client:
        commit(client, trainer, version=1)
        if dist.get_rank() == 0:  # WHOLE. Had it resharded, the next pass would hang.
            with raises(rdmad.DeadlineExceededError):
                client.pull("m", server, version=9, timeout=0.01)
        assert same(output(server), old)
        assert "shift" in client.verify("m", server, 1)
        with client.subscribe("m", server) as updates:
            output(server)
            updates.wait(30).install()
        assert same(output(server), expected)
        assert client.verify("m", server, 1) == []
        server(TOKENS).sum().backward()  # Training goes on.
        assert same(output(server), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_modules_push_and_follow(ranks, daemon, client, layout):
    ranks.run(sync, daemon.socket, layout)
    assert same(dict(client.pull("m")), dict(Net(1).state_dict()))


def follow_steadily(socket, layout, form):
    server = LAYOUTS[layout](0)
    shard = server.blocks[0][0].weight
    output(server)  # The first pass replaces some local tensors.
    into = server if form == "module" else server.state_dict()
    with (
        rdmad.connect(socket) as client,
        client.subscribe("m", into) as updates,
        unittest.mock.patch.object(_destination, "take_in", wraps=_destination.take_in) as walk,
    ):
        for step in range(1, 4):
            commit(client, trainer := LAYOUTS[layout](step), version=step)
            staged = updates.wait(30)
            output(server)  # This leaves the root gathered.
            staged.install()
            assert same(output(server), output(trainer))
            assert not walk.called, step
        commit(client, trainer := LAYOUTS[layout](4), version=4)
        staged = updates.wait(30)
        spec = (shard if form == "module" else into["blocks.0.0.weight"])._spec
        placements, spec.placements = spec.placements, (Partial(),) * spec.mesh.ndim
        with raises(Invalid, "'blocks.0.0.weight'", "Partial"):
            staged.install()
        spec.placements = placements
        commit(client, trainer := LAYOUTS[layout](5), version=5)
        staged = updates.wait(30)
        shard._local_tensor = shard._local_tensor.detach().clone()
        if form == "dict":
            with raises(Invalid, "'blocks.0.0.weight'", "has since left"):
                staged.install()
        staged.install(server)
        assert same(output(server), output(trainer))


@pytest.mark.parametrize("form", ["module", "dict"])
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp2, partly gathered", "fsdp2, tp"])
def test_a_steady_install_walks_no_dtensors_until_one_moves(ranks, daemon, layout, form):
    ranks.run(follow_steadily, daemon.socket, layout, form)


def verify_stale_copies(socket):
    with rdmad.connect(socket) as client, torch.no_grad():
        first, second = fsdp1(Net(1)), fsdp2(Net(1))
        output(first), output(second)
        first._handle.flat_param._full_param_padded.add_(1)
        second.mix.add_(1)
        return client.verify("m", first), client.verify("m", second)


def test_verify_sees_a_gathered_copy_that_differs_from_the_shards(ranks, daemon, client):
    commit(client, Net(1))
    for differing in zip(*ranks.run(verify_stale_copies, daemon.socket), strict=True):
        assert "mix" in {name for names in differing for name in names}


def use_dicts(socket):
    with rdmad.connect(socket) as client:
        server = fsdp2(Net(2))
        state = server.state_dict()
        output(server)
        with raises(Invalid, "FSDP has gathered"):
            client.pull("m", dict(server.named_parameters()))
        client.pull("m", state)
        assert computes_as(server, Net(1))

        server = fsdp1(Net(2), use_orig_params=True)
        with raises(Invalid, "nobody keeps"):
            client.pull("m", server.state_dict())
        with raises(Invalid, "outermost"):
            client.pull("m", server.module)
        with server.summon_full_params(server):
            with raises(Invalid, "summon_full_params"):
                client.pull("m", server)
            with raises(Invalid, "flattened by FSDP1"):
                client.pull("m", {"mix": server.mix})
        with raises(Invalid, "hooks", "load_state_dict"):
            client.pull("m", fsdp1(Fused(2)))

        server.set_state_dict_type(server, fsdp.StateDictType.SHARDED_STATE_DICT)
        with raises(Invalid, "nobody keeps"):
            client.pull("m", server.state_dict())
        assert computes_as(server, Net(2))
        state = server.state_dict()
        with pytest.warns(rdmad.UsageWarning):
            client.pull("m", state)
        server.load_state_dict(state)
        assert computes_as(server, Net(1))
        assert client.verify("m", server.state_dict()) == []
        with raises(Invalid, "ShardedTensor", "world_size="):
            client.push("again", state)
        client.push("again", state, version=1, rank=dist.get_rank(), world_size=SIZE)


def test_dicts_of_sharded_modules_reach_the_model_or_are_refused(ranks, daemon, client):
    commit(client, Net(1))
    ranks.run(use_dicts, daemon.socket)
    assert client.verify("again", Net(1)) == []


def place_ranks(socket):
    rank = dist.get_rank()
    with rdmad.connect(socket) as client:
        replicated = nn.parallel.DistributedDataParallel(Fused(1))
        if rank == 0:
            client.push("ddp", replicated).wait_committed()
        server = nn.parallel.DistributedDataParallel(Fused(2))
        client.pull("ddp", server, version=1)
        assert computes_as(server, Net(1))
        half = fsdp2(Net(1), mesh=mesh(2, 2)["inner"])
        client.push(f"half-{rank // 2}", half, version=1)
        client.push("explicit", half, version=1, rank=rank, world_size=SIZE)
        with raises(Invalid, "give both"):
            client.push("vague", half, version=1, world_size=SIZE)


def test_ranks_come_from_the_modules_own_group(ranks, daemon, client):
    ranks.run(place_ranks, daemon.socket)
    for model in ("ddp", "half-0", "half-1", "explicit"):
        assert client.verify(model, Net(1), 1) == []


def commit_on_rank_0(client, seed):
    if dist.get_rank() == 0:
        commit(client, Net(seed), version=seed)
    dist.barrier()


def follow_at_different_moments(socket, layout, options):
    server = LAYOUTS[layout](0)
    with rdmad.connect(socket) as client:
        commit_on_rank_0(client, 1)
        with client.subscribe("m", server, **options) as updates:
            if dist.get_rank() == 0:
                updates.wait(30).install()
                assert updates.poll() is None
            commit_on_rank_0(client, 2)
            client.pull("m", version=2)  # By now a lone subscriber would skip to it.
            if dist.get_rank() != 0:
                with raises(rdmad.FailedPreconditionError, "switch together", "rank 0 poll"):
                    updates.poll()
                updates.wait(30).install()
            assert computes_as(server, Net(1))
            updates.wait(30).install()
            assert computes_as(server, Net(2))


@pytest.mark.parametrize("options", [{}, {"group": "named"}])
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp2, tp", "fsdp1"])
def test_the_ranks_of_a_module_follow_as_one(ranks, daemon, layout, options):  # CURRENT
    ranks.run(follow_at_different_moments, daemon.socket, layout, options)


def follow_as_two_replicas(socket):
    rank, half = dist.get_rank(), fsdp2(Net(0), mesh=mesh(2, 2)["inner"])
    with rdmad.connect(socket) as client:
        with raises(Invalid, "give all of group=, rank= and size="):
            client.subscribe("m", half, rank=rank, size=SIZE)
        with unittest.mock.patch("rdmad._job.job_id", return_value=""), raises(Invalid, "group="):
            client.subscribe("m", half)
        with client.subscribe("m", half) as updates:
            if rank < 2:  # The other replica holds nobody up.
                updates.wait(30).install()
            assert computes_as(half, Net(1 if rank < 2 else 0))
            eventually(lambda: len(client.readers("m")) == SIZE)
            places = {(reader.group, reader.rank) for reader in client.readers("m")}
            dist.barrier()
        with client.subscribe("m", half, group="stages", rank=rank, size=SIZE) as updates:
            updates.wait(30).install()
            assert computes_as(half, Net(1))
    return places


def test_each_replica_of_a_job_is_a_group_of_its_own(ranks, daemon, client):  # CURRENT
    commit(client, Net(1))
    places = ranks.run(follow_as_two_replicas, daemon.socket)[0]
    assert sorted(rank for _, rank in places) == [0, 0, 1, 1]
    assert len({group for group, _ in places}) == 2


def ask_for_the_newest(socket, layout):
    server = LAYOUTS[layout](0)
    with rdmad.connect(socket) as client:
        if dist.get_rank() == 0:  # Alone, so it must start no collective.
            for ask in (client.pull, client.stage, lambda *a: asyncio.run(client.pull_async(*a))):
                with raises(Invalid, "sharded over 4 ranks", "version=", "subscribe"):
                    ask("m", server)
        assert computes_as(server, Net(0))
        client.pull("m", server, version=1)
        assert computes_as(server, Net(1))


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1"])
def test_a_sharded_module_needs_a_version(ranks, daemon, client, layout):  # CURRENT
    commit(client, Net(1))
    ranks.run(ask_for_the_newest, daemon.socket, layout)


def read_alone(socket):
    sharded, replicated = fsdp2(Net(0)), nn.parallel.DistributedDataParallel(Net(0))
    with rdmad.connect(socket) as client:
        for into in (sharded.state_dict(), replicated) if dist.get_rank() == 0 else ():
            assert client.pull("m", into).version == 1
            with client.subscribe("m", into) as updates:
                assert updates.wait(30).install().version == 1


def test_a_dict_or_a_replicated_module_needs_no_version_and_no_other_rank(ranks, daemon, client):
    commit(client, Net(1))
    ranks.run(read_alone, daemon.socket)


def move_and_pull(socket):
    with rdmad.connect(socket) as client:
        servers = fsdp1(Net(2)), fsdp1(Net(2), use_orig_params=True), fsdp2(Net(2))
        for server in servers:
            output(server)
            with client.stage("m", server, version=1) as staged:
                if server is servers[1]:
                    server.mix.data = server.mix.data.clone()
                else:
                    server.double().float()
                staged.install()
        return [computes_as(server, Net(1)) for server in servers]


def test_sharded_modules_may_move_before_the_install(ranks, daemon, client):
    commit(client, Net(1))
    assert ranks.run(move_and_pull, daemon.socket) == [[True] * 3] * SIZE


def sync_float8(socket):
    def build(seed):
        torch.manual_seed(seed)
        model = with_float8(nn.Sequential(nn.Linear(16, 64)))
        return fsdp.fully_shard(model, mesh=mesh(SIZE))

    trainer, server = build(1), build(2)
    weight = server[0].weight._local_tensor
    weight._precomputed_scale = torch.tensor(3.0)
    with rdmad.connect(socket) as client:
        commit(client, trainer, version=1)
        client.pull("m", server.state_dict(), version=1)
        return weight._precomputed_scale, client.verify("m", server, 1)


def test_float8_shards_lose_their_precomputed_scale(ranks, daemon):
    assert ranks.run(sync_float8, daemon.socket) == [(None, [])] * SIZE
