"""What a real SGLang server refuses. It then serves what it had (WHOLE)."""

import re

import pytest
import torch

from tests.frameworks.checkpoints import weights
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.lab import FLAGS
from tests.frameworks.sglang_on_cpu.server import LONG, ExitedError


def refuse(sglang, model, tensors, *flags, strict=True, **options):
    """Returns the message."""
    server = sglang.from_files(model, *flags, **options)
    before = server.weights()
    sglang.push(tensors, 1)
    reply = server.update_from_tensor(1, strict=strict)
    assert not reply["success"]
    assert server.weights() == before
    assert server.version == "default"
    return reply["message"]


def without(tensors, ending):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


def test_a_rounded_router_bias(sglang):
    tensors = {name: tensor.bfloat16() for name, tensor in weights("deepseek-v3", 1).items()}
    assert re.search("e_score_correction_bias.*rounded", refuse(sglang, "deepseek-v3", tensors))


@pytest.mark.short
def test_fp8_weights_for_an_unquantised_model(sglang):
    assert "with no scales" in refuse(sglang, "qwen3-moe", weights("qwen3-moe-block-fp8", 1))


def test_a_version_without_a_buffer(sglang):
    tensors = without(weights("gemma4", 1), "layer_scalar")
    assert "layer_scalar" in refuse(sglang, "gemma4", tensors, *FLAGS["gemma4"])


@pytest.mark.parametrize("scale", ["input_scale", "k_scale"])
def test_a_version_without_its_static_scales(sglang, scale):
    model, mocks = "qwen3-static-fp8", [probes.convert_fp8_for_cutlass, probes.give_kv_scales]
    assert scale in refuse(sglang, model, without(weights(model, 1), scale), mocks=mocks)


@pytest.mark.parametrize("strict", [True, False])
def test_experts_that_the_loader_would_pass_over(sglang, strict):
    """They are stacked, as transformers holds them."""
    tensors = {k: v for k, v in weights("qwen3-moe", 1).items() if ".experts." not in k}
    for layer in range(2):
        for name, shape in {"gate_up_proj": (4, 512, 384), "down_proj": (4, 384, 256)}.items():
            tensors[f"model.layers.{layer}.mlp.experts.{name}"] = torch.ones(shape).bfloat16()
    message = refuse(sglang, "qwen3-moe", tensors, strict=strict)
    assert "strict" not in message
    assert re.search("experts.down_proj.*checkpoint's names", message)


def test_a_version_that_only_the_last_stage_finds_lacking(sglang):
    tensors = without(weights("qwen3", 1), "model.norm.weight")
    assert "model.norm.weight" in refuse(sglang, "qwen3", tensors, layout="pp2")


def test_new_kv_scales_where_graphs_have_recorded_the_old(sglang):
    model, mocks = "qwen3-static-fp8", [probes.convert_fp8_for_cutlass, probes.give_kv_scales]
    server = sglang.from_files(model, mocks=mocks)
    before = server.weights()
    sglang.push(model, 1)
    server.call(probes.pretend_graphs_are_captured)
    assert "CUDA graphs" in server.refusal(version=1)
    assert server.weights()[0] == before[0]
    assert server.call(probes.is_unfit) == [False]

    old = {k: v for k, v in weights(model, 0).items() if k.endswith(("k_scale", "v_scale"))}
    sglang.push(weights(model, 2) | old, 2)
    server.update(version=2)
    assert server.weights() != before


@pytest.mark.parametrize("model", ["qwen3-static-fp8", "qwen3-lone-kv-scale"])
def test_new_kv_scales_are_taken_where_there_are_no_graphs(sglang, model):
    mocks = [probes.convert_fp8_for_cutlass, probes.give_kv_scales]
    server = sglang.from_files(model, mocks=mocks)
    sglang.push(model, 1)
    server.update(version=1)
    assert server.weights() == sglang.cold_weights(model, 1, mocks=mocks)


def test_an_update_that_an_outside_cache_would_outlive(sglang):  # CURRENT
    server = sglang.from_files("qwen3")
    sglang.push("qwen3", 1)
    server.call(probes.pretend_a_store_is_attached)
    assert "outside store" in server.refusal(version=1)
    assert server.version == "default"
    server.update(version=1, keep_caches=True)


@pytest.mark.parametrize("pretend", [probes.pretend_to_be_on_rocm, probes.pretend_to_be_on_an_npu])
def test_an_update_that_kernels_copies_would_outlive(sglang, pretend):  # CURRENT
    server = sglang.from_files("qwen3")
    before = server.weights()
    sglang.push("qwen3", 1)
    server.call(pretend)
    assert "copies of weights" in server.refusal(version=1)
    assert (server.weights(), server.version) == (before, "default")


def test_bad_calls(sglang):
    server = sglang.from_files("qwen3", layout="tp2")
    expected = server.generate()["output_ids"]
    assert "no option ['verison']" in server.refusal(verison=1)
    assert "with no quotes" in server.refusal(strict="false")
    assert "version" in server.refusal(version="one")
    assert "no draft model" in server.refusal(draft=True)
    assert "--enable-lora" in server.refusal(lora="mine")
    assert "version 7 of model 'policy' has not arrived" in server.refusal(version=7, timeout=0.2)
    tensors = [("model.norm.weight", torch.ones(384))]
    reply = server.send_tensors(tensors, load_format="rdmad.sglang.load_weights")
    assert "send only rdmad.sglang.request" in reply["message"]
    sglang.node.kill()
    assert "daemon" in server.refusal(version=1, timeout=1)
    assert server.generate()["output_ids"] == expected


def test_requests_that_outlast_the_timeout(sglang):
    server = sglang.from_files("qwen3")
    sglang.push("qwen3", 1)
    reply = sglang.start_generating(server, LONG)
    assert "requests are in flight" in server.refusal(version=1, in_flight="finish", timeout=3)
    server.hurry()
    assert server.generate()["output_ids"] == reply.result()["output_ids"][:4]


def test_a_load_that_breaks_off(sglang):
    server = sglang.from_files("qwen3", layout="tp2")
    sglang.push("qwen3", 1)
    running = sglang.start_generating(server, LONG)
    server.call(probes.fail_next_conversion)
    assert "serves nothing until an update succeeds" in server.refusal(version=1)
    assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"
    server.hurry()
    waiting = sglang.threads.submit(server.generate)
    server.wait(lambda: all(server.call(probes.count_held)))
    server.update(version=1)
    expected = server.generate()["output_ids"]
    assert waiting.result()["output_ids"] == expected

    sglang.push("qwen3", 2)
    server.call(probes.fail_next_conversion)
    assert "version 1 is back" in server.refusal(version=2)
    assert server.weights() == sglang.cold_weights("qwen3", 1, layout="tp2")
    assert (server.generate()["output_ids"], server.version) == (expected, "1")


def test_only_a_whole_update_of_sglangs_own_mends_one(sglang, checkpoints):
    server = sglang.from_files("qwen3")
    sglang.push("qwen3", 1)
    server.update(version=1)
    server.post("update_weights_from_disk", model_path=str(checkpoints("qwen3", 2)))
    server.call(probes.fail_next_conversion)
    assert "serves nothing" in server.refusal(version=1)  # Version 1 is not what it had.
    refused = {"model_path": str(checkpoints("qwen3", 2)), "load_format": "dummy"}
    assert not server.send("update_weights_from_disk", **refused).ok
    assert server.call(probes.is_unfit) == [True]
    # SGLang's routes wait for every request, even one that is held until they are done.
    held = sglang.threads.submit(server.generate)
    server.wait(lambda: all(server.call(probes.count_held)))
    files = {"model_path": str(checkpoints("qwen3", 2)), "abort_all_requests": True}
    server.post("update_weights_from_disk", **files)
    assert held.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.call(probes.is_unfit) == [False]


def test_an_update_while_the_weights_are_released(sglang):
    model = "qwen3"
    server = sglang.from_files(model, mocks=[probes.mock_memory_saver, probes.give_kv_scales])
    sglang.push(model, 1)
    server.post("release_memory_occupation")
    released = server.weights()
    assert "resume_memory_occupation" in server.update_from_tensor(1)["message"]
    assert server.weights() == released

    server.post("resume_memory_occupation", tags=["weights"])
    assert "not whole" in server.refusal(version=1, strict=False)
    server.update(version=1)
    assert server.weights() == sglang.cold_weights(model, 1, mocks=[probes.give_kv_scales])


@pytest.mark.parametrize(
    ("settings", "layout", "message"),
    [
        ({"model": "partial"}, "tp2", "would leave .'lm_head.weight'. unfilled"),
        ({"model": "absent", "timeout": 0.5}, "tp1", "DeadlineExceededError"),
        ({"folow": True}, "tp1", "no option .'folow'."),
        ({"follow": True}, "pp2", "cannot follow"),
    ],
)
def test_a_server_does_not_start_on_placeholders(sglang, settings, layout, message):  # CURRENT
    sglang.push("qwen3", 1)
    sglang.push(without(weights("qwen3", 1), "lm_head.weight"), 1, "partial")
    with pytest.raises(ExitedError, match=message):
        sglang.from_rdmad("qwen3", settings, layout=layout).started()
