"""Real SGLang servers that follow a trainer whose whole job is to push."""

import contextlib

import pytest
import torch

import rdmad
from tests.frameworks.checkpoints import weights
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.server import LONG
from tests.system.helpers import Tap

FOLLOW = {"follow": True, "replica": "r"}


def listed(sglang):
    return sorted(
        (each.group, each.rank, each.version) for each in sglang.trainer.readers("policy")
    )


@pytest.mark.parametrize(
    ("model", "layout"),
    [("qwen3", "tp2"), ("qwen3", "dp-attention"), ("qwen3", "dp2"), ("qwen3-moe", "ep2")],
)
def test_it_serves_each_version_and_says_so(sglang, model, layout):  # CURRENT
    with sglang.cold(model, 3, layout=layout) as cold:
        expected = cold.weights(), cold.generate()["output_ids"]
    ranks = [("r-0", 0), ("r-1", 0)] if layout == "dp2" else [("r", 0), ("r", 1)]
    server = sglang.from_rdmad(model, FOLLOW, layout=layout)
    for step in (1, 2, 3):
        sglang.push(model, step)
        server.started()
        sglang.trainer.wait_installed("policy", step, groups=list(dict(ranks)), timeout=60)
        assert listed(sglang) == [(*rank, step) for rank in ranks]
        reply = server.generate()
        assert (reply["meta_info"]["weight_version"], reply["meta_info"]["cached_tokens"]) == (
            str(step),
            0,
        )
    assert (server.weights(), reply["output_ids"]) == expected
    assert "follows model 'policy'" in server.refusal(version=2)


@pytest.mark.parametrize("in_flight", ["continue", "finish", "abort"])
def test_its_ranks_switch_between_the_same_two_steps(sglang, in_flight):  # WHOLE
    sglang.push("qwen3", 1)
    server = sglang.from_rdmad("qwen3", FOLLOW | {"in_flight": in_flight}, layout="tp2").started()
    old = server.generate(LONG)["output_ids"]
    server.call(probes.record_steps)
    reply = sglang.start_generating(server, LONG)
    sglang.push("qwen3", 2)
    if in_flight == "finish":
        server.wait(lambda: all(server.call(probes.is_draining)))
        server.hurry()
    server.wait(lambda: server.version == "2")
    server.hurry()
    tokens = reply.result()["output_ids"]
    assert (len(tokens) == LONG, tokens == old[: len(tokens)]) == {
        "continue": (True, False),
        "finish": (True, True),
        "abort": (False, True),
    }[in_flight]
    server.generate()
    first, second = server.call(probes.list_steps)
    assert first == second
    assert len(set(first)) == 2


@pytest.mark.short
def test_a_restarted_server_starts_on_the_newest_version(sglang):  # CURRENT
    sglang.push("qwen3", 1)
    sglang.from_rdmad("qwen3", FOLLOW, layout="tp2").started().kill()
    sglang.push("qwen3", 2)
    server = sglang.from_rdmad("qwen3", FOLLOW, layout="tp2").started()
    assert server.weights() == sglang.cold_weights("qwen3", 2, layout="tp2")
    assert server.generate()["meta_info"]["weight_version"] == "2"

    sglang.node.restart()
    sglang.push("qwen3", 3)
    server.wait(lambda: listed(sglang) == [("r", 0, 3), ("r", 1, 3)])
    assert server.weights() == sglang.cold_weights("qwen3", 3, layout="tp2")


def test_it_takes_no_weights_by_sglangs_own_routes(sglang, checkpoints):  # CURRENT
    sglang.push("qwen3", 1)
    server = sglang.from_rdmad("qwen3", FOLLOW).started()
    before = server.weights()
    reply = server.send("update_weights_from_disk", model_path=str(checkpoints("qwen3", 2)))
    assert "follows model 'policy'" in reply.json()["message"]
    ones = [("model.norm.weight", torch.ones(384, dtype=torch.bfloat16))]
    assert "follows model 'policy'" in server.send_tensors(ones)["message"]
    assert (server.weights(), server.version) == (before, "1")


def test_it_outlasts_a_failed_transfer_and_a_bad_version(sglang, cluster):  # WHOLE
    sglang.push("qwen3", 1)
    server = sglang.from_rdmad("qwen3", FOLLOW | {"timeout": 5}, layout="tp2").started()
    expected = server.generate()["output_ids"]

    sglang.push({"lm_head.weight": weights("qwen3", 2)["lm_head.weight"]}, 2)
    server.wait(lambda: "cannot switch to version 2" in server.log)
    assert server.generate()["output_ids"] == expected

    sglang.trainer.close()
    with contextlib.closing(Tap(cluster, "far")) as tap, rdmad.connect(tap.daemon.socket) as far:
        tap.arm(flips=10**9)
        far.push("policy", weights("qwen3", 3), version=3, run="second").wait_committed()
        server.wait(lambda: "cannot switch to version 3" in server.log)
        assert tap.flipped > 0
        assert server.generate()["output_ids"] == expected
        tap.daemon.kill()
    assert (server.generate()["output_ids"], server.version) == (expected, "1")

    with rdmad.connect(sglang.node.socket) as trainer:
        trainer.push("policy", weights("qwen3", 2), version=4, run="third").wait_committed()
        trainer.wait_installed("policy", 4, groups="r", timeout=60)
    assert server.weights() == sglang.cold_weights("qwen3", 2, layout="tp2")


@pytest.mark.parametrize(
    ("newest", "flags"), [(1, []), (2, []), (2, ["--enable-weights-cpu-backup"])]
)
def test_it_catches_up_after_a_sleep_before_it_generates(sglang, newest, flags):  # CURRENT
    with sglang.cold("qwen3", newest, layout="tp2") as cold:
        expected = cold.generate()["output_ids"]
    sglang.push("qwen3", 1)
    mocks = [probes.mock_memory_saver]
    server = sglang.from_rdmad("qwen3", FOLLOW, *flags, layout="tp2", mocks=mocks).started()
    server.post("release_memory_occupation")
    released = server.weights()
    if newest == 2:
        sglang.push("qwen3", 2)
    reply = sglang.threads.submit(server.generate)
    server.wait(lambda: all(server.call(probes.count_held)))
    assert server.weights() == released
    server.post("resume_memory_occupation")
    assert reply.result()["output_ids"] == expected
    assert server.version == str(newest)
