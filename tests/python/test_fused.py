import numpy as np
import pytest
import torch

import rdmad
from tests.python.helpers import commit, commit_ranks, raises, run_script, same

HEAD = 3
QKV = ("q", "k", "v")


def check_both_ways(client, checkpoint, fused_by_rank, split):
    """Each rank pulls its fused tensor from the checkpoint, and together they push it back."""
    commit(client, checkpoint, version=1)
    for rank, expected in enumerate(fused_by_rank):
        fused = torch.zeros_like(expected)
        client.pull("m", split(fused, rank))
        assert same(fused, expected)
    commit_ranks(client, [split(t, rank) for rank, t in enumerate(fused_by_rank)], version=2)
    assert same(client.pull("m", version=2), checkpoint)


@pytest.mark.parametrize("columns", [(5,), ()], ids=["weight", "bias"])
@pytest.mark.parametrize(("kv_heads", "size"), [(8, 1), (4, 2), (4, 4), (2, 8), (1, 4)])
def test_qkv(client, kv_heads, size, columns):
    counts = {"q": 8, "k": kv_heads, "v": kv_heads}
    checkpoint = {name: torch.randn(count * HEAD, *columns) for name, count in counts.items()}

    def fuse(rank):
        """A rank needs the KV heads that its own Q heads attend with."""
        q_heads = torch.arange(8).chunk(size)[rank]
        held = [q_heads, *[(q_heads // (8 // kv_heads)).unique()] * 2]
        by_head = [checkpoint[name].unflatten(0, (-1, HEAD)) for name in QKV]
        return torch.cat([t[heads] for t, heads in zip(by_head, held, strict=True)]).flatten(0, 1)

    check_both_ways(
        client,
        checkpoint,
        [fuse(rank) for rank in range(size)],
        lambda t, rank: rdmad.split_qkv(t, QKV, heads=8, kv_heads=kv_heads, rank=rank, size=size),
    )


def test_gate_up(client):
    checkpoint = {"gate": torch.randn(12, 5), "up": torch.randn(12, 5)}
    check_both_ways(
        client,
        checkpoint,
        [torch.cat([t.chunk(3)[rank] for t in checkpoint.values()]) for rank in range(3)],
        lambda t, rank: rdmad.split_gate_up(t, ("gate", "up"), rank=rank, size=3),
    )


@pytest.mark.parametrize(("names", "dim"), [(("e.{}.gate", "e.{}.up"), 0), ("e.{}.down", 1)])
def test_experts_under_expert_and_tensor_parallelism(client, names, dim):
    templates = [names] if isinstance(names, str) else names
    checkpoint = {name.format(e): torch.randn(4, 6) for e in range(6) for name in templates}

    def stack(first, rank):
        return torch.stack(
            [
                torch.cat([checkpoint[name.format(e)].chunk(2, dim)[rank] for name in templates])
                for e in range(first, first + 3)
            ]
        )

    check_both_ways(
        client,
        checkpoint,
        [stack(first, rank) for first in (0, 3) for rank in (0, 1)],
        lambda t, r: rdmad.split_experts(t, names, first=r // 2 * 3, dim=dim, rank=r % 2, size=2),
    )


def test_numpy_arrays_split_too(client):
    commit(client, rdmad.split_experts(np.arange(4).reshape(2, 2), "e{}"))
    assert client.pull("m")["e1"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("split", "phrase"),
    [
        (lambda t: rdmad.split_qkv(t, QKV, heads=4, kv_heads=3, size=2), "evenly"),
        (lambda t: rdmad.split_qkv(t, QKV, heads=4, kv_heads=2), "9 rows do not make 8"),
        (lambda t: rdmad.split_qkv(t, "qkv", heads=1, kv_heads=1), "3 different names"),
        (lambda t: rdmad.split_gate_up(t, ("gate", "up")), "9 rows do not make 2"),
        (lambda t: rdmad.split_gate_up(t, ("gate", "up"), rank=2, size=2), "0 to 1"),
        (lambda t: rdmad.split_experts(t, "expert"), "{}"),
        (lambda t: rdmad.split_experts(t, "e{}", dim=1), "no dimension 1"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(split, phrase):
    with raises(rdmad.InvalidArgumentError, phrase):
        split(torch.zeros(9, 2))


@pytest.mark.parametrize("mark", ["allreduce", "partition_stride"])
def test_a_parameter_with_megatrons_marks_is_not_split(mark):
    fused = torch.nn.Parameter(torch.zeros(8, 2))
    setattr(fused, mark, 1)
    for given in (fused, fused.view(8, 2)):
        with raises(rdmad.InvalidArgumentError, "'q'", "rdmad.megatron.shards"):
            rdmad.split_qkv(given, QKV, heads=4, kv_heads=2)
    assert rdmad.split_qkv(fused.detach(), QKV, heads=4, kv_heads=2).keys() == set(QKV)


def test_rdmad_megatron_imports_no_framework():
    source = "import sys, rdmad; rdmad.megatron.shards; print(*sys.modules)"
    assert not {"megatron", "torch", "transformers"} & set(run_script(source).split())
