"""A transformers model in fp32, pushed as it is, leaves each engine as a cold start would."""

import peft
import pytest
import torch
import transformers

from tests.frameworks.checkpoints import publish
from tests.frameworks.models import ALL_MODELS
from tests.frameworks.sglang_on_cpu.lab import FLAGS
from tests.frameworks.vllm_ranks import differences


def trainer_of(checkpoints, model):
    kind = getattr(transformers, ALL_MODELS[model].config["architectures"][0])
    return kind.from_pretrained(checkpoints(model, 1), dtype=torch.float32)


@pytest.mark.parametrize(
    "model",
    ["qwen3-tied", "qwen3-moe", "mixtral", "deepseek-v3", "gpt-oss", "gemma4", "qwen3-vl-moe"],
)
def test_vllm(vllm, daemon, checkpoints, model):
    cold = vllm.cold(model, 1, "tp2")
    workers = vllm.start(model, 0, "tp2")
    version = publish(daemon, trainer_of(checkpoints, model), dtype=torch.bfloat16)
    workers.call("rdmad_install", version=version)
    assert differences(workers.state(), cold) == []


def test_vllm_with_fused_experts_in_fp8(vllm, daemon, checkpoints):
    cold = vllm.cold("qwen3-moe-block-fp8", 1, "ep2")
    workers = vllm.start("qwen3-moe-block-fp8", 0, "ep2")
    options = {"dtype": torch.bfloat16, "fp8": {"*_proj.weight": "block"}}
    version = publish(daemon, trainer_of(checkpoints, "qwen3-moe"), **options)
    workers.call("rdmad_install", version=version)
    assert differences(workers.state(), cold) == []


def test_vllm_takes_what_peft_trains(daemon, checkpoints, vllm_serve):
    trainer = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(checkpoints("qwen3", 0)),
        checkpoints.adapter(1),
        is_trainable=True,
    )
    server = vllm_serve(
        daemon, "--enable-lora", "--worker-extension-cls=rdmad.vllm.WorkerExtension"
    )
    version = publish(daemon, trainer, "adapter", lora="adapter")
    server.post("v1/load_lora_adapter", lora_name="a", lora_path=f"rdmad://adapter/{version}")
    assert server.complete(model="a").adapters(0) == [1, 1]
    server.install(publish(daemon, trainer))
    assert server.complete().adapters(0) == [1, 1]


@pytest.mark.parametrize("model", ["qwen3-moe", "deepseek-v3"])
def test_sglang(sglang, pair, checkpoints, model):
    expected = sglang.cold_weights(model, 1, *FLAGS.get(model, ()))
    server = sglang.from_files(model, *FLAGS.get(model, ()))
    assert server.weights() != expected
    server.update(version=publish(pair[1], trainer_of(checkpoints, model), dtype=torch.bfloat16))
    assert server.weights() == expected
