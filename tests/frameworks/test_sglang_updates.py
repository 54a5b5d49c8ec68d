"""Updates that a trainer sends to a real SGLang server."""

import json

import pytest
import requests
import torch

from tests.frameworks.checkpoints import weights
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.server import LONG, PROMPT, ExitedError


def tokens_of(reply):
    return reply["output_ids"]


def test_a_server_generates_from_each_version(sglang):
    """Its processes are started as a user's are, so each finds the plug-in for itself."""
    with sglang.cold("qwen3", 1) as cold:
        expected = tokens_of(cold.generate())
    server = sglang.from_files("qwen3", forks=False)
    assert tokens_of(server.generate()) != expected
    sglang.push("qwen3", 1)
    assert server.update(version=1) == "Loaded version 1 of model 'policy'"
    assert server.version == "1"
    reply = server.generate()
    assert (tokens_of(reply), reply["meta_info"]["weight_version"]) == (expected, "1")
    assert [reader.version for reader in sglang.trainer.readers("policy")] == [1]


def test_each_rank_fetches_its_half(sglang):
    server = sglang.from_files("qwen3", layout="tp2")
    sglang.push("qwen3", 1)
    server.update(version=1)
    size_bytes = sum(tensor.nbytes for tensor in weights("qwen3", 1).values())
    fetched = [int(line.split()[-2]) for line in server.log.splitlines() if "Loaded vers" in line]
    assert len(fetched) == 2
    assert all(0.48 < count / size_bytes < 0.52 for count in fetched)


def test_the_engine_class_takes_a_request_in_place_of_tensors(sglang, checkpoints):
    with sglang.cold("qwen3", 1) as cold:
        expected = tokens_of(cold.generate())
    sglang.push("qwen3", 1)
    module = "tests.frameworks.sglang_on_cpu.offline"
    program = sglang.launch(checkpoints("qwen3", 0), layout="tp2", module=module)
    with pytest.raises(ExitedError, match="Results: ") as exited:
        program.wait(lambda: False)
    line = str(exited.value).split("Results: ")[1].splitlines()[0]
    before, staged, installed = json.loads(line)
    assert before == staged != installed == expected


def test_the_route_needs_the_admin_key(sglang):
    server = sglang.from_files("qwen3")
    sglang.push("qwen3", 1)
    call = {"handler": "rdmad", "payload": {"version": 1}}
    assert requests.post(f"{server.url}/plugin_weight_update", json=call).status_code == 401
    assert server.version == "default"


@pytest.mark.short
def test_the_caches_are_cleared_unless_the_caller_keeps_them(sglang):  # CURRENT
    server = sglang.from_files("qwen3")
    server.generate()
    for step, keep_caches in ((1, False), (2, True)):
        sglang.push("qwen3", step)
        server.update(version=step, keep_caches=keep_caches)
        cached = server.generate()["meta_info"]["cached_tokens"]
        assert cached == (len(PROMPT) - 1 if keep_caches else 0)


def test_an_image_is_encoded_again(sglang):  # CURRENT
    with sglang.cold("qwen3-vl", 1) as cold:
        expected = cold.describe_image()
    server = sglang.from_files("qwen3-vl")
    assert server.describe_image() != expected
    sglang.push("qwen3-vl", 1)
    assert server.update_from_tensor(1)["success"]
    assert server.describe_image() == expected


@pytest.mark.parametrize("layout", ["tp2", "dp-attention"])
def test_a_request_in_flight_goes_on_with_the_new_version(sglang, layout):
    server = sglang.from_files("qwen3", layout=layout)
    old = tokens_of(server.generate(LONG))
    sglang.push("qwen3", 1)
    reply = sglang.start_generating(server, LONG)
    server.update(version=1)
    assert not reply.done()
    server.hurry()
    mixed = tokens_of(reply.result())
    assert len(mixed) == LONG
    assert reply.result()["meta_info"]["num_retractions"] == 1
    # From the switch on, it is what the new version makes of all that came before.
    switch = next(index for index, token in enumerate(mixed) if token != old[index])
    assert switch > 0
    assert tokens_of(server.generate(4, PROMPT + mixed[:switch])) == mixed[switch : switch + 4]


@pytest.mark.parametrize("layout", ["tp2", "pp2", "dp-attention"])
def test_or_it_finishes_on_the_old_while_new_ones_wait(sglang, layout):
    server = sglang.from_files("qwen3", layout=layout)
    old = tokens_of(server.generate(LONG))
    sglang.push("qwen3", 1)
    first = sglang.start_generating(server, LONG)
    update = sglang.threads.submit(server.update, version=1, in_flight="finish")
    server.wait(lambda: all(server.call(probes.is_draining)))
    second = sglang.threads.submit(server.generate)
    server.wait(lambda: any(server.call(probes.count_held)))
    server.hurry()
    update.result()
    assert tokens_of(first.result()) == old
    assert first.result()["meta_info"]["weight_version"] == "default"
    assert tokens_of(second.result()) == tokens_of(server.generate()) != old[:4]
    assert second.result()["meta_info"]["weight_version"] == "1"


def test_or_it_is_aborted(sglang):
    server = sglang.from_files("qwen3", layout="tp2")
    sglang.push("qwen3", 1)
    reply = sglang.start_generating(server, LONG)
    server.update(version=1, in_flight="abort")
    assert reply.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.weights() == sglang.cold_weights("qwen3", 1, layout="tp2")


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_paused_server_is_updated_and_stays_paused(sglang, mode):
    server = sglang.from_files("qwen3")
    sglang.push("qwen3", 1)
    reply = sglang.start_generating(server, LONG)
    server.post("pause_generation", mode=mode)
    server.hurry()
    assert server.update_from_tensor(1)["success"]
    assert server.weights() == sglang.cold_weights("qwen3", 1)
    assert server.call(probes.count_running) == [0]
    assert not reply.done()
    server.post("continue_generation")
    assert len(tokens_of(reply.result())) == LONG


def test_it_generates_while_it_stages_or_waits_for_a_version(sglang):
    server = sglang.from_files("qwen3", "--sleep-on-idle", layout="tp2")
    before = server.weights()
    sglang.push("qwen3", 1)
    reply = sglang.start_generating(server, LONG)
    server.update(version=1, install=False)
    update = sglang.threads.submit(server.update, version=2)
    assert not reply.done()
    server.hurry()
    assert len(tokens_of(reply.result())) == LONG
    assert (server.weights(), update.done()) == (before, False)
    sglang.push("qwen3", 2)
    update.result()
    assert server.weights() == sglang.cold_weights("qwen3", 2, layout="tp2")


@pytest.mark.short
@pytest.mark.parametrize(
    ("model", "mock"),
    [
        ("qwen3-moe", probes.mock_packed_experts),
        ("qwen3-moe", probes.mock_marked_experts),
        ("qwen3-moe", probes.mock_wrapped_experts),
        ("qwen3-static-fp8", probes.convert_fp8_for_cutlass),
    ],
)
def test_weights_are_converted_once_for_each_load(sglang, model, mock):  # WHOLE
    server = sglang.from_files(model, mocks=[mock])
    before, addresses = server.weights(), server.call(probes.addresses)
    sglang.push(model, 1)
    assert server.update_from_tensor(1, install=False, flush_cache=False)["success"]
    assert server.weights() == before
    assert server.update_from_tensor(1)["success"]
    assert server.weights() == sglang.cold_weights(model, 1, mocks=[mock])
    assert server.call(probes.addresses) == addresses


def test_a_partial_version_leaves_other_layers_as_they_are(sglang):
    server = sglang.from_files("qwen3-moe", mocks=[probes.mock_packed_experts])
    (before,) = server.weights()
    sglang.push({"lm_head.weight": weights("qwen3-moe", 1)["lm_head.weight"]}, 1)
    server.update(version=1, strict=False)
    (after,) = server.weights()
    assert [name for name in before if before[name] != after[name]] == ["target.lm_head.weight"]

    expert = "model.layers.0.mlp.experts.1.down_proj.weight"
    sglang.push({expert: weights("qwen3-moe", 2)[expert]}, 2)
    assert "cannot keep" in server.refusal(version=2, strict=False)
    assert server.weights() == [after]


def test_experts_are_loaded_where_the_balancer_has_moved_them(sglang):  # WHOLE
    experts = [[2, 0, 3, 1], [3, 2, 1, 0]]
    placed = f"--init-expert-location={json.dumps({'physical_to_logical_map': experts})}"
    server = sglang.from_files("qwen3-moe", layout="ep2")
    sglang.push("qwen3-moe", 1)
    assert server.update_from_tensor(1)["success"]
    sglang.push("qwen3-moe", 2)
    assert server.update_from_tensor(2, install=False)["success"]
    server.call(probes.rebalance, experts)
    assert server.update_from_tensor(2)["success"]
    expected = sglang.cold_weights("qwen3-moe", 2, placed, layout="ep2")
    assert server.weights() == expected != sglang.cold_weights("qwen3-moe", 2, layout="ep2")


def test_sglangs_own_routes_still_work(sglang, checkpoints):
    sglang.push("qwen3", 1)
    server = sglang.from_rdmad("qwen3", {}).started()
    server.post("update_weights_from_disk", model_path=str(checkpoints("qwen3", 2)))
    assert server.weights() == sglang.cold_weights("qwen3", 2)
    server.wait(lambda: not sglang.trainer.readers("policy"))

    ones = [("model.norm.weight", torch.ones(384, dtype=torch.bfloat16))]
    assert server.send_tensors(ones)["success"]
    assert server.weights() != sglang.cold_weights("qwen3", 2)
