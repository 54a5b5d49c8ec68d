"""WHOLE: a pull that does not fit its destination writes nothing."""

import pytest
import torch

import rdmad
from tests.python.helpers import commit, raises


@pytest.mark.parametrize(
    ("pushed", "wanted"),
    [
        ("module.layers.0.weight", "layers.0.weight"),
        ("layers.0.weight", "_orig_mod.layers.0.weight"),
        ("module.layers.0.weight", "_orig_mod.layers.0.weight"),
        ("layers.0._checkpoint_wrapped_module._orig_mod.weight", "layers.0.weight"),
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
        client.pull("m", {"module.a": torch.zeros(2)}, strict=False)
