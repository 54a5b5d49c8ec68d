"""DTensors as trainers have them, in four real processes, against full_tensor()."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import rdmad
from tests.python.helpers import raises, run_script, same
from tests.python.ranks import Ranks

SIZE = 4


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(SIZE, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(5, 8)  # Over four ranks: 2, 2, 1 and 0 rows.
        self.up = nn.Linear(8, 12)
        self.down = nn.Linear(12, 8)
        self.value = nn.Linear(8, 1)
        self.head = nn.Linear(8, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("step", torch.tensor(seed))


def with_tp(model, tp_mesh):
    return parallelize_module(model, tp_mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def fsdp(seed):
    return fully_shard(Model(seed), mesh=mesh(4)).state_dict()


def fsdp_on_columns(seed):
    def place(parameter):
        return Shard(1) if parameter.ndim == 2 else None

    return fully_shard(Model(seed), mesh=mesh(4), shard_placement_fn=place).state_dict()


def hsdp(seed):
    return fully_shard(Model(seed), mesh=mesh(2, 2)).state_dict()


def tensor_parallel(seed):
    return with_tp(Model(seed), mesh(4)).state_dict()


def fsdp_with_tp(seed):
    state = fully_shard(
        with_tp(Model(seed), mesh(2, 2)["inner"]), mesh=mesh(2, 2)["outer"]
    ).state_dict()
    assert isinstance(state["up.weight"].placements[0], _StridedShard)
    return state


def pipeline(seed):
    """Two stages of two ranks, with different tensors."""
    model = Model(seed)
    for name in ["down", "value"] if dist.get_rank() < 2 else ["embed", "head", "up"]:
        delattr(model, name)
    return fully_shard(model, mesh=mesh(2, 2)["inner"]).state_dict()


def lone_strided_shard(seed):
    """Several boxes on each rank. torch's helper would give one, and a wrong one."""
    torch.manual_seed(seed)
    placement = _StridedShard(0, split_factor=3)
    return {f"w{n}": distribute_tensor(torch.randn(n, 3), mesh(4), [placement]) for n in (24, 36)}


def every_placement(seed):
    torch.manual_seed(seed)
    choices = [Replicate(), Shard(0), Shard(1)]
    return {
        f"{shape} {placements}": distribute_tensor(torch.randn(shape), mesh(2, 2), placements)
        for shape in [(1, 1), (5, 3), (8, 6)]
        for placements in itertools.product(choices, repeat=2)
    } | {"scalar": distribute_tensor(torch.randn(()), mesh(2, 2), [Replicate()] * 2)}


def gather(state):
    return {k: (v.full_tensor() if isinstance(v, DTensor) else v).clone() for k, v in state.items()}


def as_lists(state):
    return {name: tensor.tolist() for name, tensor in state.items()}


def push_and_change(socket, layout, stream):
    state = layout(seed=1)
    expected = gather(state)
    with rdmad.connect(socket) as client:
        given = iter(state.items()) if stream else state
        client.push("m", given, version=1, rank=dist.get_rank(), world_size=SIZE)
        for tensor in state.values():
            tensor.zero_()
    return as_lists(expected)


def pull_and_gather(socket, layout):
    state = layout(seed=2)
    with rdmad.connect(socket) as client:
        client.pull("m", state, version=1)
    return as_lists(gather(state))


def merged(states):
    return {name: values for state in states for name, values in state.items()}


MODEL_LAYOUTS = [fsdp, fsdp_on_columns, hsdp, tensor_parallel, fsdp_with_tp, pipeline]


@pytest.mark.parametrize("stream", [False, True], ids=["dict", "iterator"])
@pytest.mark.parametrize("layout", [*MODEL_LAYOUTS, lone_strided_shard, every_placement])
def test_readers_get_the_full_tensors_though_the_trainer_changes_them_at_once(  # FROZEN
    ranks, pair, clients, layout, stream
):
    expected = ranks.run(push_and_change, pair[1].socket, layout, stream)
    pulled = clients[0].pull("m", version=1)
    assert as_lists(pulled) == merged(expected)
    if layout in MODEL_LAYOUTS:  # The tie survives in storage, though not in DTensor.data_ptr().
        assert pulled["head.weight"] is pulled["embed.weight"]
        assert len({id(tensor) for tensor in pulled.values()}) == len(pulled) - 1
    assert ranks.run(pull_and_gather, pair[0].socket, layout) == expected


@pytest.mark.parametrize("layout", MODEL_LAYOUTS[1:])
def test_fsdp_reshards_to_any_other_layout(ranks, pair, layout):
    expected = ranks.run(push_and_change, pair[1].socket, fsdp, False)[0]
    for pulled in ranks.run(pull_and_gather, pair[0].socket, layout):
        assert pulled
        assert pulled == {name: expected[name] for name in pulled}


def push_replicas(socket, placements):
    rank = dist.get_rank()
    tensor = distribute_tensor(torch.ones(1024, 1024), mesh(2, 2), placements)
    tensor.to_local().fill_(rank)  # So that the result shows whose was stored.
    with rdmad.connect(socket) as client:
        client.push("m", {"w": tensor}, version=1, rank=rank, world_size=SIZE)


@pytest.mark.parametrize(
    ("placements", "owners"),
    [
        ([Replicate(), Replicate()], [0]),
        ([Replicate(), Shard(0)], [0, 1]),
        ([Shard(0), Replicate()], [0, 2]),
    ],
)
def test_replicas_are_stored_once_by_the_first_coordinate(
    ranks, daemon, client, placements, owners
):
    ranks.run(push_replicas, daemon.socket, placements)
    pulled = client.pull("m")["w"]
    assert pulled.unique().tolist() == owners
    assert daemon.ctl("status")["memory"]["used_bytes"] == pytest.approx(pulled.nbytes, rel=0.01)


def push_from_part_of_the_world(socket):
    """Ranks 0 and 2 are outside this mesh, and its first coordinate is rank 1."""
    tensor = distribute_tensor(torch.arange(4.0), DeviceMesh("cpu", [1, 3]), [Replicate()])
    with rdmad.connect(socket) as client:
        client.push("m", {"w": tensor}, version=1, rank=dist.get_rank(), world_size=SIZE)


def test_a_mesh_need_not_hold_every_rank(ranks, daemon, client):
    ranks.run(push_from_part_of_the_world, daemon.socket)
    assert client.pull("m")["w"].tolist() == [0, 1, 2, 3]


def push_fused(socket):
    torch.manual_seed(0)
    qkv, experts = torch.randn(10, 3), torch.randn(3, 4, 2)
    sharded = [distribute_tensor(t, mesh(2, 2), [Replicate(), Shard(0)]) for t in (qkv, experts)]
    tensors = rdmad.split_qkv(sharded[0], ("q", "k", "v"), heads=3, kv_heads=1)
    tensors |= rdmad.split_experts(sharded[1], ("gate{}", "up{}"))
    with rdmad.connect(socket) as client:
        client.push("m", tensors, version=1, rank=dist.get_rank(), world_size=SIZE, dtype="bf16")
        expected = dict(zip("qkv", qkv.bfloat16().split([6, 2, 2]), strict=True))
        for e, expert in enumerate(experts.bfloat16()):
            expected[f"gate{e}"], expected[f"up{e}"] = expert.chunk(2)
        return same(client.pull("m", version=1), expected)


def test_fused_dtensors_are_split_into_a_checkpoints_names(ranks, daemon):
    assert ranks.run(push_fused, daemon.socket) == [True] * SIZE


def misuse(socket):
    sharded = distribute_tensor(torch.ones(8), mesh(4), [Shard(0)])
    lopsided = DTensor.from_local(torch.ones(5), mesh(4), [Shard(0)], shape=(8,), stride=(1,))
    freed = sharded.clone()
    freed.to_local().untyped_storage().resize_(0)
    cases = [
        (DTensor.from_local(torch.ones(2), mesh(4), [Partial()]), SIZE, "Partial"),
        (sharded, 1, "give rank= and world_size="),
        (lopsided, SIZE, "holds (5,)"),
        (freed, SIZE, "freed"),
        (rdmad.Shard(sharded, (8,)), SIZE, "Shard of a DTensor"),
    ]
    with rdmad.connect(socket) as client:
        for tensor, world_size, phrase in cases:
            with raises(rdmad.InvalidArgumentError, "'layer.weight'", phrase):
                client.push("m", {"layer.weight": tensor}, world_size=world_size)
        with raises(rdmad.InvalidArgumentError, "'layer.weight'", "Partial"):
            client.pull("m", {"layer.weight": cases[0][0]})


def test_partial_and_other_misuse_is_refused_by_name(ranks, daemon):
    ranks.run(misuse, daemon.socket)
    assert daemon.ctl("ls")["versions"] == []


def test_a_process_may_come_back_as_another_rank(daemon):
    script = """
        import torch, torch.distributed as dist, rdmad
        from torch.distributed.tensor import DTensor, DeviceMesh, Shard
        from torch.testing._internal.distributed.fake_pg import FakeStore
        client = rdmad.connect()
        client.push("m", {"w": torch.arange(2)})
        for rank in range(2):  # Nothing is sent, so the group need not be real.
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
            w = DTensor.from_local(torch.tensor([9]), DeviceMesh("cpu", [0, 1]), [Shard(0)])
            client.pull("m", {"w": w})
            print(w.to_local().item())
            dist.destroy_process_group()
    """
    assert run_script(script, daemon) == "0\n1"
