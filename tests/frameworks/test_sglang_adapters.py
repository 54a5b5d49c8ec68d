"""LoRA adapters and draft models in a real SGLang server."""

import json

import pytest
import torch

from tests.frameworks.checkpoints import ADAPTER_CONFIG, LORA_RANK, adapter_weights, weights
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.server import LONG

LORA = "--enable-lora", "--max-lora-rank=8", "--lora-backend=torch_native"
LORA += ("--lora-target-modules", *ADAPTER_CONFIG["target_modules"])


def push_adapter(sglang, version, tensors, config=ADAPTER_CONFIG):
    sglang.push(tensors, version, "adapter", metadata={"adapter_config.json": json.dumps(config)})


def adapted(server, name="mine", tokens=8):
    return server.generate(tokens, lora_path=name)["output_ids"]


@pytest.mark.parametrize("layout", ["tp1", "tp2"])
def test_an_adapter_is_swapped_while_a_request_uses_the_old(sglang, checkpoints, layout):  # WHOLE
    paths = "--lora-paths", *(f"{step}={checkpoints.adapter(step)}" for step in (1, 2))
    with sglang.cold("qwen3", 0, *LORA, *paths, layout=layout) as cold:
        old, new = adapted(cold, "1", LONG), adapted(cold, "2")
    assert old[:8] != new
    server = sglang.from_files("qwen3", *LORA, layout=layout)
    push_adapter(sglang, 1, adapter_weights(1))
    server.update(model="adapter", version=1, lora="mine")

    reply = sglang.start_generating(server, LONG, lora_path="mine")
    push_adapter(sglang, 2, adapter_weights(2))
    assert server.update(model="adapter", lora="mine") == "Loaded version 2 of model 'adapter'"
    assert not reply.done()
    server.hurry()
    assert reply.result()["output_ids"] == old
    assert adapted(server) == new
    server.wait(lambda: set(server.call(probes.count_adapters)) == {1})
    sglang.trainer.wait_installed("adapter", 2, count=server.ranks, timeout=30)


def resized(tensors, ending, axis, change):
    """Only the first tensor with that ending."""
    name = next(name for name in tensors if name.endswith(f"{ending}.weight"))
    shape = list(tensors[name].shape)
    shape[axis] += change
    return tensors | {name: tensors[name].new_ones(shape)}


def copied(tensors, old, new):
    return tensors | {k.replace(old, new): v for k, v in tensors.items() if old in k}


def list_bad_adapters(good):
    """Each is the refusal's words, the tensors, and perhaps a configuration."""
    for change in (-2, 2):
        for layer in ("q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"):
            for factor, axis in ("lora_A", 1), ("lora_B", 0):
                bad = resized(good, f"{layer}.{factor}", axis, change)
                yield f"{layer}.{factor}.weight' has shape", bad
        thin = resized(good, "o_proj.lora_A", 0, change)
        yield "rank", thin
        yield "rank", resized(good, "o_proj.lora_B", 1, change)
        yield "rank", resized(thin, "o_proj.lora_B", 1, change)
    yield "has shape", resized(resized(good, "k_proj.lora_B", 0, 2), "v_proj.lora_B", 0, -2)
    for factor in ("lora_A", "lora_B"):
        yield "both factors", {k: v for k, v in good.items() if f"o_proj.{factor}" not in k}
    for old, new in [
        ("layers.0.", "layers.7."),
        ("o_proj", "x_proj"),
        ("self_attn.o_proj", "cross_attn.o_proj"),
        ("model.layers.0.self_attn.o_proj", "vision.layers.0.self_attn.o_proj"),
        ("layers.0.mlp.down_proj", "pooler"),
        ("mlp.down_proj", "mlp.experts.0.down_proj"),
    ]:
        yield "has no layer", copied(good, old, new)
    yield "no LoRA factor", good | {"base_model.model.model.norm.weight": torch.ones(384)}
    yield "no lora_A.weight", {"weight": torch.ones(2, 2)}
    yield "alpha_pattern", good, ADAPTER_CONFIG | {"alpha_pattern": {"q_proj": 1}}
    yield "without r and lora_alpha", good, {}
    wide = {k: v.repeat((8, 1) if "lora_A" in k else (1, 8)) for k, v in good.items()}
    yield "max-lora-rank", wide, ADAPTER_CONFIG | {"r": 8 * LORA_RANK}


@pytest.mark.parametrize("layout", ["tp1", "tp2"])
def test_a_bad_adapter_leaves_the_old_one(sglang, layout):  # WHOLE
    server = sglang.from_files("qwen3", *LORA, layout=layout)
    push_adapter(sglang, 1, adapter_weights(1))
    server.update(model="adapter", lora="mine")
    expected = adapted(server)
    for version, (words, *adapter) in enumerate(list_bad_adapters(adapter_weights(2)), start=2):
        push_adapter(sglang, version, *adapter)
        assert words in server.refusal(model="adapter", version=version, lora="mine")
    assert adapted(server) == expected
    assert set(server.call(probes.count_adapters)) == {1}
    assert {reader.version for reader in sglang.trainer.readers("adapter")} == {1}


def test_an_adapter_of_experts_and_embeddings_is_checked_too(sglang):  # WHOLE
    good = {}
    for name, weight in weights("qwen3-moe", 0).items():
        if ".experts." in name or name == "lm_head.weight":
            layer = "base_model.model." + name.removesuffix(".weight")
            good[f"{layer}.lora_A.weight"] = weight.new_ones(LORA_RANK, weight.shape[1])
            good[f"{layer}.lora_B.weight"] = weight.new_ones(weight.shape[0], LORA_RANK)
    config = ADAPTER_CONFIG | {"target_modules": ["gate_proj", "up_proj", "down_proj", "lm_head"]}
    server = sglang.from_files("qwen3-moe", *LORA, "lm_head", layout="tp2")
    push_adapter(sglang, 1, good, config)
    server.update(model="adapter", lora="mine")
    cases = [
        ("has shape", resized(good, "up_proj.lora_B", 0, 2), config),
        ("has shape", resized(good, "down_proj.lora_A", 1, 2), config),
        ("has shape", resized(good, "lm_head.lora_B", 0, 2), config),
        ("has no layer", copied(good, "experts.0.", "experts.9."), config),
        ("has no layer", good, ADAPTER_CONFIG),
    ]
    for version, (words, *adapter) in enumerate(cases, start=2):
        push_adapter(sglang, version, *adapter)
        assert words in server.refusal(model="adapter", version=version, lora="mine")
    assert server.call(probes.count_adapters) == [1, 1]


def test_a_rank_stabilised_adapter_has_its_own_scale(sglang):
    """That is lora_alpha / sqrt(r)."""
    server = sglang.from_files("qwen3", *LORA, layout="pp2")
    alpha = ADAPTER_CONFIG["lora_alpha"] * LORA_RANK**0.5
    changes = {"plain": {}, "stable": {"use_rslora": True}, "scaled": {"lora_alpha": alpha}}
    for version, (name, change) in enumerate(changes.items(), start=1):
        push_adapter(sglang, version, adapter_weights(1), ADAPTER_CONFIG | change)
        server.update(model="adapter", version=version, lora=name)
    assert adapted(server, "plain") != adapted(server, "stable") == adapted(server, "scaled")


def test_no_copy_keeps_an_adapter_that_another_has_refused(sglang):
    server = sglang.from_files("qwen3", *LORA, layout="dp2")
    push_adapter(sglang, 1, adapter_weights(1))
    server.call(probes.fail_next_adapter_in_copy, 1)
    assert "a test says so" in server.refusal(model="adapter", lora="mine")
    assert server.call(probes.count_adapters) == [0, 0]


def part(digests, role):
    return [{k: v for k, v in rank.items() if k.startswith(role)} for rank in digests]


def test_a_separate_draft_has_a_model_of_its_own(sglang, checkpoints):
    def drafting(step):
        path = f"--speculative-draft-model-path={checkpoints('qwen3-tied', step)}"
        return "--speculative-algorithm=STANDALONE", path

    sglang.push("qwen3", 1)
    sglang.push("qwen3-tied", 1, "draft")
    settings = {"follow": True, "draft_model": "draft"}
    server = sglang.from_rdmad("qwen3", settings, *drafting(0), layout="tp2").started()
    assert server.weights() == sglang.cold_weights("qwen3", 1, *drafting(1), layout="tp2")
    sglang.push("qwen3-tied", 2, "draft")
    server.update(model="draft", version=2, draft=True)
    assert server.weights() == sglang.cold_weights("qwen3", 1, *drafting(2), layout="tp2")
    assert server.version == "1"
    server.kill()

    server = sglang.from_rdmad("qwen3", {}, *drafting(2), layout="tp2").started()
    assert server.weights() == sglang.cold_weights("qwen3", 1, *drafting(2), layout="tp2")


def test_a_prediction_layer_that_is_not_pushed_is_kept(sglang):
    model, eagle = "deepseek-v3-mtp", "--speculative-algorithm=EAGLE"
    server = sglang.from_files(model, eagle)
    (before,) = part(server.weights(), "draft.model.decoder")
    sglang.push({k: v for k, v in weights(model, 1).items() if ".layers.2." not in k}, 1)
    server.update(version=1)
    assert part(server.weights(), "target") == part(sglang.cold_weights(model, 1, eagle), "target")
    assert part(server.weights(), "draft.model.decoder") == [before] != [{}]
    assert "the draft keeps its weights" in server.log
