"""A transformers model goes by its checkpoint's names and layouts."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

import rdmad
from rdmad import _transformers
from tests.docs.examples import example
from tests.frameworks.trainers.architectures import (
    ARCHITECTURES,
    build,
    output,
    saved,
)
from tests.python.helpers import commit, raises, same

pytestmark = pytest.mark.short
MOE, DEEPSEEK = "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM"
GEMMA = "Gemma3ForConditionalGeneration"


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_version_is_what_save_pretrained_writes(client, daemon, tmp_path, architecture):
    trainer, server = build(architecture, 1), build(architecture, 2)
    for model in (trainer, reloaded(trainer, tmp_path / "saved")):
        commit(client, model)
        assert same(client.pull("m"), saved(model))
    assert not client.pull("m", server).unread
    assert same(server.state_dict(), trainer.state_dict())
    assert client.verify("m", server) == []

    daemon.ctl("pull", "m", tmp_path / "pulled")
    opened, info = type(trainer).from_pretrained(tmp_path / "pulled", output_loading_info=True)
    assert not any(info.values())
    assert same(opened.state_dict(), trainer.state_dict())
    model.save_pretrained(tmp_path / "saved")
    for file in (tmp_path / "saved").glob("*.json"):
        pulled = tmp_path / "pulled" / file.name
        assert json.loads(pulled.read_text()) == json.loads(file.read_text())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", [DEEPSEEK, "GptOssForCausalLM"])
def test_a_cast_spares_what_the_model_keeps_in_fp32(client, tmp_path, architecture, dtype):
    trainer = build(architecture, 1)
    server = reloaded(trainer, tmp_path, dtype=dtype)
    commit(client, trainer, dtype=dtype)
    assert same(client.pull("m"), saved(server))
    assert json.loads(client.describe("m").metadata["config.json"])["dtype"] in str(dtype)


def test_a_pattern_that_names_such_a_tensor_still_casts_it(client):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    for dtype, expected in [("bf16", "F32"), ({"*": "bf16", "*_bias": "bf16"}, "BF16")]:
        commit(client, build(DEEPSEEK, 1), dtype=dtype)
        assert client.describe("m").tensors[name][0] == expected


def test_the_recipe(client):
    model, server = build(MOE, 1), build(MOE, 2).bfloat16()
    recipe = example("docs/trainers.md", "into=server")
    recipe.run(client=client, model=model, server=server, step=7, torch=torch)
    assert same(server.state_dict(), model.bfloat16().state_dict())


def test_weights_that_were_untied_stay_apart(client, daemon, tmp_path):
    trainer, server = build("Qwen3ForCausalLM", 1), build("Qwen3ForCausalLM", 2)
    commit(client, trainer)
    trainer.lm_head.weight = torch.nn.Parameter(trainer.lm_head.weight * 2)
    commit(client, trainer)
    with raises(rdmad.Error, "lm_head.weight"):
        client.pull("m", server)
    daemon.ctl("pull", "m", tmp_path / "pulled")
    assert same(output(type(trainer).from_pretrained(tmp_path / "pulled")), output(trainer))


def test_a_model_is_traced_again_only_when_it_changes(client):
    trainer, server = build(MOE, 1), build(MOE, 2)
    with mock.patch.object(_transformers, "_revert", wraps=_transformers._revert) as trace:
        for step in range(4):
            with torch.no_grad():
                trainer.model.layers[0].mlp.experts.down_proj += step
            client.pull("m", server, version=commit(client, trainer))
            assert same(server.state_dict(), trainer.state_dict())
        assert trace.call_count == 2
        for model in (trainer, server):
            experts = model.model.layers[0].mlp.experts
            experts.gate_up_proj.data = experts.gate_up_proj.data.mT.contiguous().mT.mul_(2)
        trainer.config.eos_token_id = 5
        client.pull("m", server, version=commit(client, trainer))
    assert same(client.pull("m"), saved(trainer))
    assert same(server.state_dict(), trainer.state_dict())
    assert json.loads(client.describe("m").metadata["config.json"])["eos_token_id"] == 5


def qwen3_vl_moe(expert_size):
    text = ARCHITECTURES[MOE] | {"moe_intermediate_size": expert_size}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def test_what_transformers_loads_either_way_round_goes_as_it_was_published(
    client, daemon, tmp_path
):
    model = qwen3_vl_moe(24)
    commit(client, model)
    expected = {n: t.mT if ".experts." in n else t for n, t in saved(model).items()}
    assert same(client.pull("m"), expected)
    daemon.ctl("pull", "m", tmp_path / "pulled")
    assert same(type(model).from_pretrained(tmp_path / "pulled").state_dict(), model.state_dict())
    with raises(rdmad.InvalidArgumentError, "gate_up_proj", "square"):
        client.push("m", qwen3_vl_moe(32))


def test_an_edit_deep_in_the_configuration_travels(client):
    model = build(GEMMA, 1)
    commit(client, model)
    model.config.text_config.sliding_window = 77
    commit(client, model)
    config = json.loads(client.describe("m").metadata["config.json"])
    assert config["text_config"]["sliding_window"] == 77


def test_a_model_that_was_dequantised_as_it_loaded(client, tmp_path):
    model = build("GptOssForCausalLM", 1)
    tensors = saved(model)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        scales = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
        blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plainly = transformers.Mxfp4Config(dequantize=True)
    trainer = type(model).from_pretrained(tmp_path, quantization_config=plainly)
    commit(client, trainer)
    assert same(client.pull("m"), trainer.state_dict())
    assert "quantization_config" not in client.describe("m").metadata["config.json"]


def test_half_a_model_is_refused(client):
    model = build("LlamaForCausalLM", 1)
    renaming = transformers.core_model_loading.WeightRenaming
    model._weight_conversions = [renaming("layers.0.", "layers.1.")]  # Back, they collide.
    with raises(rdmad.InvalidArgumentError, "loses 9 tensors"):
        client.push("m", model)
    model._weight_conversions, model._tp_size = None, 2
    for call in (client.push, client.pull):
        with raises(rdmad.InvalidArgumentError, "look whole"):
            call("m", model)
