"""Patterns that come to nothing must not pass for ones that worked (CURRENT)."""

import pytest
import torch

import rdmad
from tests.python.helpers import commit, commit_ranks, raises

STATE = {"q_proj.weight": torch.ones(128, 128), "norm.weight": torch.ones(128)}
FORMS = pytest.mark.parametrize("form", [dict, lambda d: iter(d.items())], ids=["dict", "stream"])


@FORMS
def test_fp8_that_quantises_nothing_is_refused(client, form):
    for pattern, cause in [("*_porj.weight", "none of the names"), ("norm.*", "two dimensions")]:
        with raises(rdmad.InvalidArgumentError, pattern, cause):
            client.push("m", form(STATE), fp8={pattern: "block"})
    assert client.versions("m") == []
    commit(client, form(STATE), fp8={"*_proj.weight": "block"})
    assert client.describe("m").tensors["q_proj.weight"][0] == "F8_E4M3"


def test_one_of_several_ranks_may_quantise_nothing(client):
    commit_ranks(client, [dict([entry]) for entry in STATE.items()], fp8="block")
    assert "q_proj.weight_scale_inv" in client.describe("m").tensors


@FORMS
def test_a_dtype_pattern_that_matches_nothing_warns_once(client, form):
    dtype = {"*": "bf16", "norm.*": None, "*.rooter": None}
    with pytest.warns(rdmad.UsageWarning, match="rooter") as warned:
        versions = [commit(client, form(STATE), dtype=dtype) for _ in range(2)]
    assert (len(warned), versions) == (1, [1, 2])


def test_fp8_must_match_on_some_rank_but_not_on_all(client):  # CURRENT
    stages = [{name: torch.ones(128, 128)} for name in ("embed.weight", "q_proj.weight")]
    commit_ranks(client, stages, fp8={"*_proj.weight": "block"})
    options = {"version": 2, "world_size": 2, "fp8": {"*_porj.weight": "block"}}
    for push in [client.push("m", stage, rank=r, **options) for r, stage in enumerate(stages)]:
        with raises(rdmad.InvalidArgumentError, "fp8= matches no", "on any rank"):
            push.wait_committed()
    assert [entry.version for entry in client.versions("m")] == [1]
