"""Pushes that quantise, against torch."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rdmad
from tests.frameworks.trainers.wire import Wire
from tests.python.fp8_reference import all_quantised, quantised, rows, weight
from tests.python.helpers import commit, commit_ranks, raises, same, stored_bytes
from tests.python.ranks import Ranks

KINDS = ["block", "tensor"]
forms = pytest.mark.parametrize(
    "form", [dict, lambda tensors: iter(tensors.items())], ids=["dict", "iterator"]
)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_weights_and_scales_are_torchs_bit_for_bit(client, dtype, kind):
    wide, stacked = weight(300, 4200).to(dtype), weight(2, 3, 130, 200).to(dtype)
    tensors = {
        "whole": weight(256, 384).to(dtype),
        "ragged": wide,
        "transposed": wide.T,
        "window": wide[3:200, 5:700:3],
        "broadcast": wide[:1, :200].expand(150, 200),
        "stacked": stacked,
        "permuted": stacked.permute(1, 0, 3, 2),
        "one": weight(1, 1).to(dtype),
    }
    expected = all_quantised(tensors, kind)
    commit(client, tensors, fp8=kind)
    assert same(client.pull("m"), expected)


@pytest.mark.parametrize("flush_denormals", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_finite_value_and_every_tie(client, dtype, flush_denormals):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    values = patterns.view(torch.float16 if dtype == torch.float16 else torch.bfloat16)
    values = values.to(dtype).nan_to_num(0, 0, 0)
    under_one_scale = values.clamp(-448, 448).view(256, 256).clone()
    under_one_scale[::128, ::128] = 448
    tensors = {
        "by_exponent": values.view(512, 1, 128),
        "ties": under_one_scale,
        "largest": torch.full((2, 2), torch.finfo(dtype).max, dtype=dtype),
        "zeros": torch.zeros(130, 130, dtype=dtype),
    }
    expected = all_quantised(tensors)
    torch.set_flush_denormal(flush_denormals)
    try:
        commit(client, tensors, fp8="block")
    finally:
        torch.set_flush_denormal(False)
    assert same(client.pull("m"), expected)
    assert all(tensor.float().isfinite().all() for tensor in expected.values())
    assert (expected["zeros_scale_inv"] > 0).all()


def test_patterns_choose_and_what_is_no_matrix_is_left_to_dtype(client):
    ready = quantised("ready.weight", weight(200, 200))
    tensors = ready | {
        "embed.weight": weight(10, 8),
        "up.weight": weight(130, 8),
        "down.weight": weight(8, 130),
        "norm.weight": weight(8),
        "counts": torch.ones(2, 2, dtype=torch.int32),
        "empty": torch.ones(0, 200),
    }
    fp8 = {"*": "block", "embed.*": None, "down.*": "tensor"}
    commit(client, tensors, fp8=fp8, dtype=torch.bfloat16)
    tensors |= {name: tensors[name].bfloat16() for name in ("embed.weight", "norm.weight")}
    tensors |= quantised("up.weight", tensors["up.weight"])
    tensors |= quantised("down.weight", tensors["down.weight"], "tensor")
    tensors["empty"] = tensors["empty"].to(torch.float8_e4m3fn)
    assert same(client.pull("m"), tensors | {"empty_scale_inv": torch.ones(0, 2)})


def test_wrong_spellings(client):
    with raises(rdmad.InvalidArgumentError, "fp8 is True", '"block"'):
        client.push("m", {"w": weight(2, 2)}, fp8=True)
    with raises(rdmad.InvalidArgumentError, "fp8="):
        client.push("m", {"w": weight(2, 2)}, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize("kind", KINDS)
def test_streams_that_repeat_or_change_and_reuse_their_memory(client, kind):  # FROZEN
    def generate(tensors):
        buffer = torch.empty(200, 130)
        for name, tensor in tensors.items():
            yield name, buffer.copy_(tensor)

    for step, names in enumerate(["abc", "abc", "abd", "ab"]):
        tensors = {name: weight(200, 130, seed=10 * step + i) for i, name in enumerate(names)}
        commit(client, generate(tensors), fp8=kind)
        assert same(client.pull("m"), all_quantised(tensors, kind))


@forms
@pytest.mark.parametrize("kind", KINDS)
def test_ties_and_aliases_share_their_scales(client, daemon, form, kind):
    tied = weight(200, 130)
    for _ in range(2):
        commit(
            client, form({"a": tied, "b": tied, "c": tied}), aliases={"d": "b"}, fp8={"[ab]": kind}
        )
        expected = all_quantised(dict.fromkeys("abd", tied), kind) | {"c": tied}
        assert same(client.pull("m"), expected)
        once = quantised("a", tied, kind).values()
        assert stored_bytes(daemon) == tied.nbytes + sum(tensor.nbytes for tensor in once)


def test_a_buffer_that_was_doubled_unseen_is_no_tie(client):
    buffer = weight(8, 8)
    expected = all_quantised({"a": buffer, "b": 2 * buffer})
    assert same(expected["a"], expected["b"])

    def generate():
        yield "a", buffer
        buffer.numpy()[...] *= 2
        yield "b", buffer

    commit(client, generate(), fp8="block")
    assert same(client.pull("m"), expected)


def test_an_alias_from_another_rank_gets_the_scales(client):
    embed, norm = weight(200, 8), weight(8)
    client.push("m", {"embed": embed}, version=1, world_size=2, fp8="block")
    commit(client, {"norm": norm}, version=1, rank=1, world_size=2, aliases={"head": "embed"})
    assert same(client.pull("m"), all_quantised({"embed": embed, "head": embed}) | {"norm": norm})


@pytest.mark.parametrize("kind", KINDS)
def test_replicas_must_agree_even_if_only_their_scales_differ(client, kind):
    first = weight(200, 130)
    commit_ranks(client, [{"w": first}, {"w": first.clone()}], fp8=kind)
    commit_ranks(client, [{"w": first}, {"w": 3 * first}], fp8=kind, version=2, per_rank="w")
    for version in (1, 2):
        assert same(client.pull("m", version=version), quantised("w", first, kind))
    pushes = [
        client.push("m", {"w": first * 2**rank}, version=3, rank=rank, world_size=2, fp8=kind)
        for rank in range(2)
    ]
    for push in pushes:
        with raises(rdmad.InvalidArgumentError, "'w_scale", "different values"):
            push.wait_committed()


def with_one(value):
    tensor = weight(256, 130)
    tensor[255, 129] = value
    return {"w": tensor}


REFUSALS = {
    "per rank": (
        {"w": rows(weight(256, 8), 100, 256)},
        {"fp8": "block", "per_rank": "w"},
        ["'w'", "[100:256, 0:8] shares an FP8 scale", "out of per_rank"],
    ),
    "nan": (with_one(torch.nan), {"fp8": "block"}, ["'w'", "a NaN"]),
    "infinity": (with_one(-torch.inf), {"fp8": "tensor"}, ["'w'", "an infinity"]),
    "name": (
        {"w_scale_inv": torch.ones(1, 1), "w": weight(8, 8)},
        {"fp8": "block", "per_rank": "*"},
        ["'w_scale_inv' is pushed", "scales of 'w'"],
    ),
    "name of an alias's scale": (
        {"w": weight(8, 8), "v_scale": torch.ones(())},
        {"fp8": "tensor", "aliases": {"v": "w"}},
        ["'v_scale' is pushed", "scales of 'v'"],
    ),
    "name of an alias": (
        {"w": weight(8, 8), "x": torch.ones(())},
        {"fp8": "tensor", "aliases": {"w_scale": "x"}},
        ["'w_scale' is pushed"],
    ),
}


@forms
@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refusal_names_the_tensor_to_every_rank(client, form, refusal):
    tensors, options, phrases = REFUSALS[refusal]
    waiting = client.push("m", {"norm": weight(8)}, version=1, world_size=2, timeout=30)
    with raises(rdmad.InvalidArgumentError, *phrases):
        client.push("m", form(tensors), version=1, rank=1, world_size=2, **options)
    with raises(rdmad.AbortedError, "rank 1", *phrases):
        waiting.wait_committed()
    assert client.versions("m") == []


@pytest.mark.parametrize(
    ("dtype", "phrases"),
    [(torch.float32, ["'w'", "F8_E4M3", "F32"]), (torch.float8_e4m3fn, ["'w_scale_inv'", "gap"])],
    ids=["unquantised", "without_scales"],
)
def test_ranks_that_disagree_do_not_commit(client, dtype, phrases):  # Case 35
    whole = weight(256, 8)
    pushes = [
        client.push("m", {"w": rows(whole, 0, 128)}, version=1, world_size=2, fp8="block"),
        client.push("m", {"w": rows(whole.to(dtype), 128, 256)}, version=1, rank=1, world_size=2),
    ]
    for push in pushes:
        with raises(rdmad.InvalidArgumentError, *phrases):
            push.wait_committed()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


def placed_weights():
    return {"rows": weight(512, 130), "grid": weight(256, 256), "experts": weight(3, 130, 200)}


def push_dtensors(socket, stream):
    mesh = init_device_mesh("cpu", (2, 2))
    placements = {
        "rows": [Replicate(), Shard(0)],
        "grid": [Shard(1), Shard(0)],
        "experts": [Shard(0), Shard(0)],  # The last rank has none.
        "whole": [Replicate(), Replicate()],
    }
    tensors = placed_weights() | {"whole": weight(9, 9)}
    state = {name: distribute_tensor(tensors[name], mesh, placements[name]) for name in tensors}
    state["tied"] = state["experts"]
    with rdmad.connect(socket) as client:
        given, fp8 = iter(state.items()) if stream else state, {"*": "block", "whole": "tensor"}
        client.push("m", given, version=1, rank=dist.get_rank(), world_size=4, fp8=fp8)


@pytest.mark.parametrize("stream", [False, True], ids=["dict", "iterator"])
def test_dtensor_ranks_quantise_as_one_would(ranks, pair, clients, stream):
    ranks.run(push_dtensors, pair[1].socket, stream)
    tensors = placed_weights()
    expected = all_quantised(tensors | {"tied": tensors["experts"]})
    assert same(
        clients[0].pull("m", version=1), expected | quantised("whole", weight(9, 9), "tensor")
    )


def layers():
    """On four ranks: even rows, uneven ones, fewer than a block's, and fewer than the ranks."""
    shapes = {"even": (768, 130), "uneven": (301, 260), "thin": (40, 300), "router": (3, 130)}
    model = nn.Module()
    for name, (outputs, inputs) in shapes.items():
        model.add_module(name, nn.Linear(inputs, outputs, bias=False))
    model.experts = nn.Parameter(torch.empty(6, 200, 130))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = weight(*parameter.shape, seed=seed)
    return model


def with_fsdp2(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (4,)))


def with_experts_cut_by_row(model):
    mesh = init_device_mesh("cpu", (4,))
    return fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(p.ndim - 2))


def with_hsdp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return fully_shard(model, mesh=mesh)


def with_fsdp2_and_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"even": ColwiseParallel(), "uneven": RowwiseParallel(), "thin": RowwiseParallel()}
    return fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])


def with_fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def push_sharded(sockets, shard, kind):
    """Returns how many collectives and sends that took."""
    model = shard(layers())
    with rdmad.connect(sockets[dist.get_rank() % len(sockets)]) as client, Wire() as wire:
        commit(client, model, version=1, fp8=kind, rank=dist.get_rank(), world_size=4)
    return wire.calls


@pytest.mark.parametrize(
    ("shard", "kind"),
    [
        (with_fsdp2, "block"),
        (with_fsdp2, "tensor"),
        (with_experts_cut_by_row, "block"),
        (with_hsdp, "block"),
        (with_fsdp2_and_tp, "block"),
        (with_fsdp1, "block"),
    ],
)
def test_sharded_modules_quantise_as_one_rank_would_with_no_collective(
    ranks, pair, clients, shard, kind
):
    assert ranks.run(push_sharded, [node.socket for node in pair], shard, kind) == [0] * 4
    assert same(clients[0].pull("m", version=1), all_quantised(layers().state_dict(), kind))


def test_each_fsdp_rank_stores_its_share_and_rdmactl_reads_the_version(ranks, cluster, tmp_path):
    nodes = [cluster.node(f"node{rank}", "--transports=tcp") for rank in range(4)]
    ranks.run(push_sharded, [node.socket for node in nodes], with_experts_cut_by_row, "block")
    expected = all_quantised(layers().state_dict())
    reader = cluster.node("reader", "--transports=tcp")
    assert same(load_file(reader.ctl("pull", "m", tmp_path / "out")["file"]), expected)
    share = sum(tensor.nbytes for tensor in expected.values()) / 4
    assert [node.bytes_sent() for node in nodes] == pytest.approx([share] * 4, rel=0.02)
