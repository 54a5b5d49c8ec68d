"""Draft models: one that is in the policy's checkpoint (MTP), and one that has its own."""

import pytest

import rdmad
from tests.frameworks.checkpoints import publish, weights
from tests.frameworks.vllm_ranks import MODES, differences
from tests.python.helpers import raises

MTP_MODEL = "deepseek-v3-mtp"


def mtp():
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


def separate_draft(folder):
    speculation = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 1}
    return {"speculative_config": speculation}


def is_of_draft(key):
    return key[1].startswith("draft.")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", ["tp1", pytest.param("ep2", marks=pytest.mark.short)])
def test_an_mtp_layer_is_updated_with_its_target(vllm, daemon, layout, mode):
    cold = vllm.cold(MTP_MODEL, 1, layout, **mtp())
    workers = vllm.start(MTP_MODEL, 0, layout, reload_mode=mode, **mtp())
    assert any(map(is_of_draft, differences(workers.state(), cold)))
    workers.call("rdmad_install", version=publish(daemon, weights(MTP_MODEL, 1)))
    assert differences(workers.state(), cold) == []


def test_an_mtp_layer_starts_from_the_version(vllm, daemon):
    cold = {step: vllm.cold(MTP_MODEL, step, **mtp()) for step in (1, 2)}
    publish(daemon, weights(MTP_MODEL, 1))
    workers = vllm.start(MTP_MODEL, load_format="rdmad", **mtp())
    assert differences(workers.state(), cold[1]) == []
    workers.call("rdmad_install", version=publish(daemon, weights(MTP_MODEL, 2)))
    assert differences(workers.state(), cold[2]) == []


def test_a_trainer_without_the_mtp_layer_leaves_it_as_its_folder_has_it(vllm, daemon):
    old, new = (vllm.cold(MTP_MODEL, step, **mtp()) for step in (0, 1))
    publish(daemon, weights("deepseek-v3", 1))
    state = vllm.start(MTP_MODEL, load_format="rdmad", **mtp()).state()
    stale = differences(state, new)
    assert stale
    assert all(is_of_draft(key) and state[key] == old[key] for key in stale)


@pytest.mark.short
def test_a_separate_draft_is_not_given_the_policy(vllm, daemon, checkpoints):
    """The two have the same shapes, so nothing else would notice."""
    draft = checkpoints("qwen3", 3)
    cold = vllm.cold("qwen3", 1, **separate_draft(draft))
    publish(daemon, weights("qwen3", 1))
    workers = vllm.start("qwen3", load_format="rdmad", **separate_draft(draft))
    assert differences(workers.state(), cold) == []


@pytest.mark.parametrize("mode", MODES)
def test_a_separate_draft_is_updated_by_itself(vllm, daemon, checkpoints, mode):
    cold = vllm.cold("qwen3", 0, "tp2", **separate_draft(checkpoints("qwen3-tied", 2)))
    options = separate_draft(checkpoints("qwen3-tied", 1))
    workers = vllm.start("qwen3", 0, "tp2", reload_mode=mode, **options)
    version = publish(daemon, weights("qwen3-tied", 2), "draft")
    workers.call("rdmad_install", model="draft", version=version, draft=True)
    assert differences(workers.state(), cold) == []


def test_a_separate_draft_starts_from_a_model_of_its_own(vllm, daemon, checkpoints):
    cold = vllm.cold("qwen3", 1, **separate_draft(checkpoints("qwen3-tied", 2)))
    publish(daemon, weights("qwen3", 1))
    publish(daemon, weights("qwen3-tied", 2), "draft")
    workers = vllm.start(
        "qwen3",
        load_format="rdmad",
        model_loader_extra_config={"draft_model": "draft"},
        **separate_draft(checkpoints("qwen3-tied", 0)),
    )
    assert differences(workers.state(), cold) == []


def test_an_update_of_a_draft_that_is_not_there(vllm, daemon):
    workers = vllm.start("qwen3")
    before, version = workers.state(), publish(daemon, weights("qwen3", 1))
    with raises(rdmad.Error, "draft"):
        workers.call("rdmad_install", version=version, draft=True)
    assert differences(workers.state(), before) == []
