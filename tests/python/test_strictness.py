"""WHOLE: a pull that does not fit its destination writes nothing."""

import pytest
import torch

import rdmad
from tests.python.helpers import commit, raises


@pytest.mark.parametrize(
    ("pushed", "wanted"),
    [
        ("module.model.layers.0.weight", "_orig_mod.layers.0.weight"),
        ("layers.0.weight", "model.layers.0.weight"),
        ("model.layers.0.weight", "layers.0.weight"),
        ("layers.0.weight", "layers.0.wieght"),
    ],
)
def test_a_missing_name_lists_its_near_matches(client, pushed, wanted):
    commit(client, {"other": torch.ones(2), pushed: torch.ones(2)})
    into = {"other": torch.zeros(2), wanted: torch.zeros(2)}
    with raises(rdmad.NotFoundError, f"no tensor '{wanted}'", f"Did you mean '{pushed}'?"):
        client.pull("m", into)
    assert not into["other"].any()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("wrong", "phrase"),
    [
        (torch.zeros(2, 2), "F32 [2, 2]"),
        (torch.zeros(4, dtype=torch.bfloat16), "BF16 [4]"),
        (torch.zeros(1).expand(4), "broadcast"),
    ],
)
def test_a_wrong_shape_or_dtype(client, daemon, strict, wrong, phrase):
    commit(client, {"a": torch.ones(4), "b": torch.ones(4)})
    into = {"a": torch.zeros(4), "b": wrong}
    with pytest.raises(rdmad.InvalidArgumentError) as kept:
        client.pull("m", into, strict=strict)
    assert "'b'" in str(kept.value)
    assert phrase in str(kept.value)
    assert not into["a"].any()
    assert daemon.ctl("status")["leases"] == []


def test_a_pull_that_is_not_strict_skips_some_names_but_never_all(client):
    commit(client, {"a": torch.ones(2)})
    into = {"cache": torch.zeros(3), "a": torch.zeros(2)}
    assert client.pull("m", into, strict=False).missing == ["cache"]
    assert into["a"].all()
    assert not into["cache"].any()
    assert list(client.stage("m", into, strict=False).tensors()) == ["a"]
    with raises(rdmad.NotFoundError, "Did you mean 'a'"):
        client.pull("m", {"model.a": torch.zeros(2)}, strict=False)


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m[:, :4], m[:, 3:7]),
        lambda m: (m[:, 4:], m.T[1:5, :]),
        lambda m: (m[:, ::2], m.flatten()[13:29].view(4, 4)),
        lambda m: (m[:, :4], m.view(torch.int16)[:, 7:11]),
    ],
    ids=["columns", "transposed", "dense_in_strided", "half_an_element"],
)
def test_destinations_that_share_a_byte_are_refused(client, views):  # CURRENT
    memory = torch.zeros(4, 8)
    into = dict(zip("ab", views(memory), strict=True))
    commit(client, {name: torch.ones_like(view) for name, view in into.items()})
    with raises(rdmad.InvalidArgumentError, "'a' and 'b' overlap"):
        client.pull("m", into)
    assert not memory.any()


def test_a_destination_that_overlaps_itself_is_refused(client):  # CURRENT
    commit(client, {"a": torch.ones(3, 4)})
    with raises(rdmad.InvalidArgumentError, "'a'", "strides [3, 1]", "overlap"):
        client.pull("m", {"a": torch.zeros(10).unfold(0, 4, 3)})


def test_thousands_of_destinations_may_interleave(client):
    whole, memory = torch.randn(8, 5000), torch.zeros(8, 5000)
    commit(client, {str(i): column for i, column in enumerate(whole.T)})
    backwards = memory.numpy()[::-1]
    client.pull("m", {str(i): column for i, column in enumerate(backwards.T)})
    assert torch.equal(memory.flip(0), whole)


@pytest.mark.parametrize("buffers", [True, False])
def test_placeholders_retire_nothing(client, buffers):  # CURRENT
    trainer, server = (torch.nn.BatchNorm1d(4, track_running_stats=buffers) for _ in range(2))
    torch.nn.init.normal_(trainer.weight)
    commit(client, trainer.state_dict(), keep=1)
    hollow = {name: torch.empty(0) for name, _ in trainer.named_parameters()}
    with raises(rdmad.InvalidArgumentError, "'weight'", "ZeRO-3"):
        commit(client, trainer.state_dict() | hollow, keep=1)
    assert client.pull("m", server.state_dict()).version == 1
    batch = torch.randn(3, 4)
    assert torch.equal(trainer(batch), server(batch))
