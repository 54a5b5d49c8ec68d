"""Proof of what is being served."""

import pytest
import torch

import rdmad
from tests.python.helpers import commit, commit_ranks, raises
from tests.system.helpers import eventually, fails


def rows(tensor, rank):
    half = len(tensor) // 2
    return rdmad.Shard(tensor[rank * half : (rank + 1) * half], tensor.shape, (rank * half, 0))


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return {name: torch.randn(2048, 1024).bfloat16() for name in ("q", "k", "v")}


def test_any_cut_is_checked_and_no_weights_move(pair, clients, weights):
    reader, trainer = clients
    commit_ranks(trainer, [{n: rows(t, rank) for n, t in weights.items()} for rank in range(2)])
    live = {n: rdmad.Shard(t[5:2000, 3:700], t.shape, (5, 3)) for n, t in weights.items()}
    assert reader.verify("m", live, 1) == reader.verify("m", weights) == []
    assert trainer.verify("m", live, 1) == []

    weights["q"][0, 0] += 1  # Outside the shard.
    weights["k"].view(torch.int16)[1999, 699] ^= 1
    weights["v"][[7, 8]] = weights["v"][[8, 7]]  # Case 33: right values in wrong places.
    assert reader.verify("m", live, 1) == ["k", "v"]
    assert reader.verify("m", weights, 1) == ["q", "k", "v"]
    assert pair[0].ctl("status")["bytes_received"] == 0


def test_stale_weights_and_a_head_that_was_never_tied_are_named(client, weights):  # Cases 32, 38
    commit(client, weights)
    stale = weights["k"].clone()
    weights["k"] += 1
    commit(client, weights | {"head": weights["q"]})
    live = {"q": weights["q"], "head": torch.zeros_like(stale), "k": stale, "extra": stale}
    assert client.verify("m", live, 2) == ["head", "k", "extra"]
    assert client.verify("m", {"k": stale}, 1) == []


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.int32, torch.float64])
def test_every_width_and_scalars(client, dtype):
    state = {"w": torch.arange(24).reshape(2, 3, 4).to(dtype), "s": torch.tensor(1).to(dtype)}
    commit(client, state | {"none": torch.empty(0)})
    box = rdmad.Shard(state["w"][:, 1:, 1:3], (2, 3, 4), (0, 1, 1))
    assert client.verify("m", state | {"w": box, "none": torch.empty(0)}) == []
    assert client.verify("m", {n: torch.zeros_like(t) for n, t in state.items()}) == ["w", "s"]


def test_a_check_that_cannot_be_made_is_an_error_not_a_pass(pair, clients, weights):
    reader, trainer = clients
    commit(trainer, weights)
    with raises(rdmad.InvalidArgumentError, "no tensors"):
        reader.verify("m", {})
    with raises(rdmad.InvalidArgumentError, "'q' is BF16", "F32"):
        reader.verify("m", {"q": weights["q"].float()})
    with raises(rdmad.DeadlineExceededError, "version 2"):
        reader.verify("m", weights, 2, timeout=0.1)
    pair[1].kill()
    eventually(lambda: not pair[0].ctl("ls")["versions"][0]["nodes"])
    with raises(rdmad.UnavailableError, "node 'trainer'"):
        reader.verify("m", weights)


def test_diff_compares_versions_however_they_were_cut(pair, clients, weights):
    trainer = clients[1]
    commit_ranks(trainer, [{n: rows(t, rank) for n, t in weights.items()} for rank in range(2)])
    weights["k"][9, 9] += 1
    commit(trainer, {"q": weights["q"], "k": weights["k"], "head": weights["q"]})
    assert pair[0].ctl("diff", "m", 1, 2) == {
        **{"model": "m", "from": 1, "to": 2},
        **{"changed": ["k"], "added": ["head"], "removed": ["v"], "unchanged": ["q"]},
    }
    with fails("version 0", "retired"):
        pair[0].ctl("diff", "m", 0, 2)
    with fails("'x'", "whole number"):
        pair[0].ctl("diff", "m", "x", 2)


def test_versions_are_listed_described_and_removed(client, weights):
    commit(client, weights | {"head": weights["q"]}, run="r", metadata={"lr": "1"})
    commit(client, weights, run="r")
    client.push("other", weights).wait_committed()
    assert [(v.model, v.version) for v in client.versions()] == [("m", 1), ("m", 2), ("other", 1)]
    assert client.describe("m", version=1) == rdmad.Contents(
        version=1,
        run="r",
        tensors=dict.fromkeys(weights, ("BF16", (2048, 1024))),
        aliases={"head": "q"},
        metadata={"lr": "1"},
    )
    client.remove("m", version=1)
    assert [v.version for v in client.versions("m")] == [2]
    client.remove("m")
    with raises(rdmad.NotFoundError, "no model 'm'"):
        client.remove("m")
