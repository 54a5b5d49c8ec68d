"""Tensors of every kind, in and out, and the traps in torch's."""

import array

import ml_dtypes
import numpy as np
import pytest
import torch

import rdmad
from tests.python.helpers import commit, commit_ranks, raises, same, stored_bytes

Invalid = rdmad.InvalidArgumentError
TORCH_DTYPES = [
    *["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"],
    *["float16", "bfloat16", "float32", "float64", "complex64", "float4_e2m1fn_x2"],
    *["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"],
]


def test_a_module_goes_from_one_node_to_another_in_two_lines(clients):
    reader, trainer = clients
    trained, served = (
        torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4)) for _ in range(2)
    )
    trained(torch.randn(5, 8))
    expected = {name: tensor.clone() for name, tensor in trained.state_dict().items()}

    trainer.push("policy", trained.state_dict(), version=7, run="r", metadata={"lr": "1e-5"})
    trained[0].weight.data.zero_()  # FROZEN
    report = reader.pull("policy", into=served.state_dict(), version=7)

    assert same(dict(served.state_dict()), expected)
    size = sum(tensor.nbytes for tensor in expected.values())
    assert (report.version, report.run, report.bytes) == (7, "r", size)
    assert report.bytes_by_transport == {"tcp": size}
    assert [(route.node, route.fallback_cause) for route in report.routes] == [("trainer", "")]
    assert 0 < report.install_seconds < report.seconds
    assert reader.describe("policy").metadata == {"lr": "1e-5"}


def test_every_torch_dtype_comes_back_as_a_new_tensor_and_as_a_view(client):
    noise = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    tensors = {name: noise.clone().view(getattr(torch, name)) for name in TORCH_DTYPES}
    tensors |= {"scalar": torch.tensor(3.5), "empty": torch.empty(0, 4), "名前\n": torch.ones(1)}
    commit(client, tensors)
    pulled = client.pull("m")
    assert same(pulled, tensors)
    assert pulled.report.version == 1
    assert same(client.stage("m").tensors(), tensors)


def test_numpy_and_the_buffer_protocol(client):
    frozen = np.arange(6.0)
    frozen.flags.writeable = False
    tensors = {
        "reversed": np.arange(24, dtype=np.int16).reshape(4, 6)[::-1, ::-2],
        "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
        "frozen": frozen,
        "scalar": np.float32(2),
        "bf16": np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T,
        "bytes": memoryview(b"abc"),
        "array": array.array("i", [1, 2]),
    }
    commit(client, tensors)
    pulled = client.pull("m", framework="numpy")
    for name, given in tensors.items():
        assert pulled[name].dtype == np.asarray(given).dtype
        assert np.array_equal(pulled[name], given)

    into = {"bytes": bytearray(3), "bf16": torch.zeros(3, 2, dtype=torch.bfloat16)}
    client.pull("m", into)
    assert into["bytes"] == b"abc"
    assert into["bf16"].tolist() == [[0, 3], [1, 4], [2, 5]]
    with raises(Invalid, "'frozen'", "read-only"):
        client.pull("m", {"frozen": frozen})


def test_an_object_with_nothing_but_dlpack(client):
    class Exporter:
        def __init__(self, values):
            self.values = values

        def __dlpack__(self, **options):
            return self.values.__dlpack__(**options)

    commit(client, {"w": Exporter(np.arange(4))})
    into = Exporter(np.zeros(4, dtype=int))
    client.pull("m", {"w": into})
    assert into.values.tolist() == [0, 1, 2, 3]


def test_strided_views_on_both_sides(clients):
    reader, trainer = clients
    source = torch.randn(40, 30, 6).permute(1, 2, 0)[::2, :, 3:]
    commit(trainer, {"w": source})
    canvas = torch.zeros(37, 12, 8)
    view = canvas.permute(2, 1, 0)[1:6, ::2]
    reader.pull("m", {"w": rdmad.Shard(view, source.shape, (4, 0, 0))})
    assert same(view, source[4:9])
    view.zero_()
    assert not canvas.any()


def test_a_name_may_have_several_shards(client):
    whole = torch.randn(6, 2)
    commit(client, {"w": [rdmad.Shard(whole[i : i + 3], (6, 2), (i, 0)) for i in (3, 0)]})
    rows = torch.zeros(2, 2)
    into = {"w": [rdmad.Shard(rows[:1], (6, 2), (5, 0)), rdmad.Shard(rows[1:], (6, 2))]}
    with client.stage("m", into) as staged:
        assert same(torch.cat(staged.tensors()["w"]), whole[[5, 0]])
        staged.install()
    assert same(rows, whole[[5, 0]])


def test_parameters_that_require_gradients_and_inference_tensors(client):
    trained = torch.nn.Linear(3, 3)
    commit(client, trained.named_parameters())
    with torch.inference_mode():
        served = torch.nn.Linear(3, 3)
    commit(client, served.named_parameters(), version=2)
    client.pull("m", served.named_parameters(), version=1)
    assert same(served.weight, trained.weight)


def test_signs_that_dlpack_would_drop(client):
    conjugate = torch.tensor([1 + 2j]).conj()
    commit(client, {"conjugate": conjugate, "negated": conjugate.imag})
    pulled = client.pull("m")
    assert (pulled["conjugate"].item(), pulled["negated"].item()) == (1 - 2j, -2)
    with raises(Invalid, "conjugated"):
        client.pull("m", {"conjugate": conjugate})


@pytest.mark.parametrize("bytes_left", [0, 396])
@pytest.mark.parametrize("start", [0, 90])
def test_storage_that_was_freed_or_shrunk_is_refused(client, start, bytes_left):
    tensor = torch.ones(100)[start:]
    commit(client, {"w": tensor})
    tensor.untyped_storage().resize_(bytes_left)
    with raises(Invalid, "'w'", "freed"):
        client.push("m", {"w": tensor})
    with raises(Invalid, "'w'", "freed"):
        client.pull("m", {"w": tensor})


def test_install_follows_memory_that_was_freed_and_allocated_again(client):  # WHOLE
    commit(client, {"a": torch.ones(4), "b": torch.ones(1 << 20)})
    into = {"a": torch.zeros(4), "b": torch.zeros(1 << 20)}
    with client.stage("m", into) as staged:
        staged.wait()
        into["b"].untyped_storage().resize_(0)
        with raises(Invalid, "'b'", "freed"):
            staged.install()
        assert not into["a"].any()
        squatter = torch.zeros(1 << 20)
        into["b"].untyped_storage().resize_(4 << 20)
        staged.install()
    assert into["b"].eq(1).all()
    assert not squatter.any()


class Wrapper(torch.Tensor):
    """As quantisation libraries make: it has a shape, and no memory of its own."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=4)

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2).to_sparse(), "dense"),
        (Wrapper, "Wrapper"),
        (torch.nn.UninitializedParameter, "Uninitialized"),
        (lambda: torch.ones(2, dtype=torch.complex128), "128 bits"),
        (lambda: np.ones(2, dtype=">f4"), "byte order"),
        (lambda: np.array(["text"]), "no array of numbers"),
        (lambda: None, "NoneType"),
        (lambda: 1.5, "float"),
        (lambda: {"nested": torch.ones(1)}, "dict"),
        (lambda: [torch.ones(1)], "list of rdmad.Shard"),
        (lambda: rdmad.Shard(torch.ones(2), (4,), (3,)), "out of range"),
        (lambda: rdmad.Shard(torch.ones(2), (2**62,)), "overflows"),
    ],
)
def test_what_is_no_tensor_is_named_and_nothing_is_pushed(client, daemon, make, phrase):
    with raises(Invalid, "'bad'", phrase):
        client.push("m", {"good": torch.ones(1), "bad": make()})
    assert daemon.ctl("ls")["versions"] == []


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"version": -1}, "version is -1"),
        ({"version": "3"}, "version is '3'"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"world_size": 2**40}, "world_size"),
        ({"timeout": float("nan")}, "timeout"),
        ({"timeout": 0}, "above zero"),
        ({"dtype": torch.int8}, "bfloat16"),
        ({"metadata": {"step": 3}}, "metadata['step']"),
        ({"per_rank": 3}, "per_rank"),
        ({"model": "../x"}, "model name"),
        ({"model": None}, "model"),
        ({"tensors": 3}, "a torch module"),
        ({"tensors": [torch.ones(2)]}, "(name, tensor) pairs"),
        ({"tensors": {1: torch.ones(1)}}, "name"),
        ({"tensors": {"\udcff": torch.ones(1)}}, "UTF-8"),
        ({"tensors": [("w", torch.ones(1))] * 2}, "twice"),
    ],
)
def test_bad_arguments(client, options, phrase):
    with raises(Invalid, phrase):
        client.push(**{"model": "m", "tensors": {"w": torch.ones(1)}, **options})


@pytest.mark.parametrize("shape", [(), (4, 4), 4, (-1,)])
def test_a_shard_must_describe_its_tensor(shape):
    with raises(Invalid, "global"):
        rdmad.Shard(torch.ones(2), shape)


def test_tied_weights_are_sent_once(clients, pair):
    reader, trainer = clients
    embedding = torch.nn.Parameter(torch.randn(64, 8))
    commit(trainer, {"embed": embedding.detach(), "head": embedding.detach()})
    tied = torch.zeros(64, 8)
    report = reader.pull("m", {"embed": tied, "head": tied})
    assert same(tied, embedding)
    assert report.bytes == pair[1].bytes_sent() == embedding.nbytes

    untied = {"embed": torch.zeros(64, 8), "head": torch.zeros(64, 8)}
    reader.pull("m", untied)
    assert same(untied, {"embed": embedding, "head": embedding})
    pulled = reader.pull("m")
    assert pulled["embed"] is pulled["head"]


def test_views_of_one_storage_are_tied_only_if_they_are_the_same_view(client, daemon):
    flat = torch.randn(32)
    square = flat[:16].view(4, 4)
    distinct = {
        "square": square,
        "offset": flat[16:].view(4, 4),
        "shape": flat[:16].view(2, 8),
        "strides": square.T,
        "dtype": square.view(torch.int32),
        "empty": torch.empty(0),  # These two have one address, which is null.
        "also empty": torch.empty(0, 2),
    }
    commit(client, {**distinct, "tied": flat.view(8, 4)[:4]})
    assert same(client.pull("m"), {**distinct, "tied": square})
    assert stored_bytes(daemon) == 5 * square.nbytes


def test_a_rank_that_holds_none_of_a_tied_weight(client, daemon):
    whole = torch.randn(1, 4)
    parts = [
        {name: rdmad.Shard(held, (1, 4)) for name in ("embed", "head")}
        for held in (whole, whole[:0])
    ]
    commit_ranks(client, parts)
    assert same(client.pull("m"), {"embed": whole, "head": whole})
    assert stored_bytes(daemon) == whole.nbytes


def test_a_tied_destination_is_not_given_two_sources(client):  # WHOLE
    commit(client, {"embed": torch.ones(4), "head": torch.full((4,), 2.0)})
    tied = torch.zeros(4)
    with raises(Invalid, "'embed'", "'head'", "same memory"):
        client.pull("m", {"embed": tied, "head": tied})
    assert not tied.any()
    commit(client, {"embed": torch.ones(4)}, aliases={"head": "embed"})
    client.pull("m", {"embed": tied, "head": tied})
    assert tied.all()


def test_a_tie_that_was_lost_on_the_way_is_accepted_only_if_every_byte_agrees(clients):
    reader, trainer = clients
    weight, tied = torch.randn(2000, 600), torch.zeros(2000, 600)

    def push(head, version):
        parts = [
            {
                "embed": rdmad.Shard(weight.chunk(2)[r], weight.shape, (r * 1000, 0)),
                "head": rdmad.Shard(head.chunk(2, 1)[r], weight.shape, (0, r * 300)),
            }
            for r in range(2)
        ]
        commit_ranks(trainer, parts, version=version)

    push(head := weight.clone(), version=1)
    reader.pull("m", {"embed": tied, "head": tied}, version=1)
    assert same(tied, weight)
    head[-1, -1] += 1
    push(head, version=2)
    with raises(Invalid, "differ in this version"):
        reader.pull("m", {"embed": tied, "head": tied}, version=2)


def test_install_follows_tensors_that_were_replaced(client):
    commit(client, {"weight": torch.ones(2, 2)})
    model = torch.nn.Linear(2, 2, bias=False)
    into = model.state_dict(keep_vars=True)
    with client.stage("m", into) as staged:
        model.half().float()
        staged.install()
        into["weight"] = torch.zeros(2, 2)
        staged.install()
        staged.install({"weight": (other := torch.zeros(2, 2))})
    assert all(tensor.eq(1).all() for tensor in (model.weight, into["weight"], other))


def test_pulled_tensors_can_be_saved_and_loaded(client, tmp_path):
    commit(client, {"w": torch.ones(2)})
    torch.save(client.pull("m"), tmp_path / "saved")
    assert same(torch.load(tmp_path / "saved"), {"w": torch.ones(2)})


def test_plain_tensors_must_agree_across_ranks_unless_exempt(client):
    parts = [{"bn.running_mean": torch.full((2,), float(rank))} for rank in range(2)]
    commit_ranks(client, parts, per_rank="*.running_*")
    assert same(client.pull("m"), parts[0])
    last = client.push("m", parts[1], version=2, rank=1, world_size=2)
    first = client.push("m", parts[0], version=2, world_size=2)
    for push in (first, last):
        with raises(Invalid, "'bn.running_mean'"):
            push.wait_committed()
