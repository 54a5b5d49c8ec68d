"""Each answer of a real SGLang server carries the version that made it (CURRENT)."""

import json

import pytest
import requests

from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.server import IS_OLD, LONG, PROMPT
from tests.frameworks.test_sglang_adapters import LORA

SAMPLING = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def label_of(reply):
    return reply["meta_info"]["weight_version"]


def stream(server, **options):
    call = {"input_ids": PROMPT, "sampling_params": SAMPLING, "stream": True} | options
    lines = server.send("generate", **call).text.splitlines()
    return [json.loads(line.removeprefix("data:")) for line in lines if "meta_info" in line]


def with_copies_on_two_versions(sglang, *flags):
    """The first copy is on version 11. The second has failed to leave version 10."""
    server = sglang.from_files("qwen3", *flags, layout="dp2")
    for step in (0, 1):
        sglang.push("qwen3", step, version=10 + step)
    server.update(version=10)
    server.call(probes.fail_next_conversion_in_copy, 1)
    assert "version 10 is back" in server.refusal(version=11)
    return server


@pytest.mark.short
def test_each_copy_labels_its_own_answers(sglang):
    server = with_copies_on_two_versions(sglang)
    for copy, label in enumerate(["11", "10"]):
        chunks = stream(server, routed_dp_rank=copy)
        assert len(chunks) > 1
        assert {label_of(chunk) for chunk in chunks} == {label}
        reply = server.generate(routed_dp_rank=copy)
        assert label_of(reply) == label
        assert "rdmad" not in json.dumps([reply, chunks])
        call = {"model": "any", "prompt": PROMPT, "max_tokens": 2, "routed_dp_rank": copy}
        assert server.post("v1/completions", **call)["metadata"]["weight_version"] == label
    assert server.version == "11"


def test_and_its_own_embeddings(sglang):
    server = with_copies_on_two_versions(sglang, "--is-embedding")
    replies = [server.post("encode", input_ids=PROMPT) for _ in range(2)]  # They take turns.
    assert {label_of(reply) for reply in replies} == {"10", "11"}
    assert "rdmad" not in json.dumps(replies)


def test_a_last_token_that_is_handled_after_the_switch(sglang):
    """With keep_caches, the switch falls between a step and the handling of its tokens."""
    server = sglang.from_files("qwen3")
    old = server.generate(1)["output_ids"]
    sglang.push("qwen3", 1)
    server.call(probes.pause_after_next_step)
    reply = sglang.threads.submit(server.generate, 1)
    server.wait(lambda: all(server.call(probes.is_paused)))
    server.update(version=1, keep_caches=True)
    assert (server.version, reply.done()) == ("1", False)
    server.post("continue_generation", torch_empty_cache=False)
    assert (reply.result()["output_ids"], label_of(reply.result())) == (old, "default")
    assert label_of(server.generate()) == "1"


def test_a_request_that_is_aborted_before_the_new_version_adds_to_it(sglang):
    server = sglang.from_files("qwen3")
    sglang.push("qwen3", 1)
    server.call(probes.pace_steps, 0.3)
    sampling = SAMPLING | {"max_new_tokens": LONG}
    chunks = sglang.threads.submit(stream, server, sampling_params=sampling)
    server.wait(lambda: any(server.call(probes.count_running)))
    server.post("pause_generation", mode="retract")
    server.update(version=1)
    server.post("abort_request", abort_all=True)
    assert chunks.result()[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert {label_of(chunk) for chunk in chunks.result()} == {"default"}


def test_every_tokenizer_worker_hears_of_a_switch(sglang):
    sglang.push("qwen3", 1, version=10)
    flags = "--tokenizer-worker-num=2", *LORA
    server = sglang.from_rdmad("qwen3", {"follow": True}, *flags).started()
    server.wait(lambda: server.log.count("Application startup complete") == 2)
    sglang.push("qwen3", 2, version=11)
    sglang.trainer.wait_installed("policy", 11, count=1, timeout=60)
    replies = sglang.threads.map(lambda _: server.generate(), range(16))
    assert {label_of(reply) for reply in replies} == {"11"}
    assert set(sglang.threads.map(lambda _: server.version, range(16))) == {"11"}
    assert "follows model" in server.update_from_tensor(10)["message"]
    assert "--tokenizer-worker-num 1" in server.update_from_tensor(10, lora="mine")["message"]
    if IS_OLD:  # Its workers would let anyone call the route.
        assert requests.post(f"{server.url}/plugin_weight_update", json={}).status_code == 404


def test_sglangs_own_routes_change_the_label(sglang, checkpoints):
    def labels():
        return {server.version, label_of(server.generate())}

    sglang.push("qwen3", 1)
    server = sglang.from_rdmad("qwen3", {}).started()
    server.wait(lambda: server.version == "1")  # Though it has had no request.
    files = {"model_path": str(checkpoints("qwen3", 2))}
    server.post("update_weights_from_disk", **files)
    assert labels() == {"default"}
    server.post("update_weights_from_disk", **files, weight_version="files")
    assert labels() == {"files"}
    server.post("update_weight_version", new_version="mine")
    assert labels() == {"mine"}
    server.update(version=1)
    assert labels() == {"1"}
    assert not server.send("update_weights_from_disk", **files, load_format="dummy").ok
    assert labels() == {"default"}  # It may have written some weights.


def test_weights_that_a_sleep_has_lost_have_no_number(sglang):
    sglang.push("qwen3", 1)
    server = sglang.from_rdmad("qwen3", {}, mocks=[probes.mock_memory_saver]).started()
    server.wait(lambda: server.version == "1")
    server.post("release_memory_occupation")
    server.post("resume_memory_occupation")
    assert server.version == "default"
