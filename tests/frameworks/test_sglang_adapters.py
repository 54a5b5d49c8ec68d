"""LoRA adapters and draft models in a real SGLang server."""

import json

import pytest

from tests.frameworks.checkpoints import ADAPTER_CONFIG, adapter_weights, weights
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


def test_a_bad_adapter_leaves_the_old_one(sglang):  # WHOLE
    server = sglang.from_files("qwen3", *LORA, layout="tp2")
    push_adapter(sglang, 1, adapter_weights(1))
    server.update(model="adapter", lora="mine")
    expected = adapted(server)
    good = adapter_weights(2)
    cases = {
        "does not fit": ({name: t[:, :-2].contiguous() for name, t in good.items()},),
        "belongs to a layer": ({"weight": next(iter(good.values()))},),
        "max-lora-rank": (good, ADAPTER_CONFIG | {"r": 64}),
        "without r and lora_alpha": (good, {}),
    }
    for version, (message, adapter) in enumerate(cases.items(), start=2):
        push_adapter(sglang, version, *adapter)
        assert message in server.refusal(model="adapter", version=version, lora="mine")
    assert adapted(server) == expected
    assert server.call(probes.count_adapters) == [1, 1]
    assert {reader.version for reader in sglang.trainer.readers("adapter")} == {1}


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
