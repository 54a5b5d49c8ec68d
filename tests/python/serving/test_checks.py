"""What would not leave a model as a cold start does is refused before a write (CURRENT, WHOLE)."""

import dataclasses

import pytest
import safetensors.torch
import torch

import rdmad
from tests.python.helpers import commit, raises
from tests.python.serving.loaders import (
    NEWEST,
    Half,
    Watched,
    checkpoint,
    cold,
    holds,
    parameter,
    state,
)

FP8 = torch.float8_e4m3fn
PARTIAL = dataclasses.replace(NEWEST, strict=False)


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.fixture
def refused(trainer, updating):
    """Pushes tensors, and checks that an update to them fails with those phrases, harmlessly."""

    def check(model, tensors, *phrases, request=NEWEST):
        updater = updating(model)
        before = state(updater.engine.model)
        commit(trainer, tensors)
        with pytest.raises(rdmad.InvalidArgumentError) as caught:
            updater.install(request)
        for phrase in phrases:
            assert phrase in str(caught.value)
        assert "strict" not in str(caught.value)  # That advice would lead to stale weights.
        after = state(updater.engine.model)
        assert all(torch.equal(after[name].float(), before[name].float()) for name in before)
        assert updater.is_whole

    return check


def test_a_missing_or_misshapen_tensor(refused):
    refused(Half(), without(checkpoint(1), "down.weight"), "['down'] unfilled")
    narrow = {"down.weight": torch.ones(32, 4).bfloat16()}
    refused(Half(), checkpoint(1) | narrow, "version 2", "loader refuses")


@pytest.mark.parametrize("text", ["bad metadata", "the loader hates meta-llama's subclass"])
def test_a_loaders_error_is_a_refusal_whatever_it_says(refused, text):
    class Fussy(Half):
        def load_down_weight(self, whole):
            raise ValueError(text)

    refused(Fussy(), checkpoint(1), "loader refuses", text)


def test_clearing_a_slot_does_not_fill_it(refused):
    class Clears(Half):
        def load_down_weight(self, whole):
            self.down.data.zero_()
            self.down.data[:16].copy_(whole[:16, :32])

    refused(Clears(), checkpoint(1), "['down'] unfilled")


@pytest.mark.parametrize("request_", [NEWEST, PARTIAL])
def test_experts_under_a_name_that_the_loader_passes_over(refused, request_):
    tensors = checkpoint(1)
    tensors["experts.gate_up_proj"] = tensors.pop("experts.weight")
    refused(Half(), tensors, "['experts']", "['experts.gate_up_proj']", request=request_)


def test_a_partial_version_keeps_the_rest(trainer, updating):
    updater, part = updating(model := Half()), {"down.weight": checkpoint(1)["down.weight"]}
    commit(trainer, part)
    assert updater.install(PARTIAL).missing == ["qkv", "experts", "vocabulary"]
    assert holds(model, cold(Half(), part))


def test_fp8_into_a_layer_that_has_no_scales(refused):
    fp8 = {"down.weight": torch.ones(32, 64).to(FP8), "down.weight_scale_inv": torch.ones(1, 1)}
    refused(Half(), checkpoint(1) | fp8, "'down.weight' as float8_e4m3fn", "no scales")


def test_a_bias_that_the_layer_lacks(refused):
    refused(Half(), checkpoint(1) | {"down.bias": torch.ones(32)}, "'down.bias'", "configuration")


def test_an_adapter_that_the_loader_passes_over(trainer, refused, updating):
    tensors = checkpoint(1) | {"down.lora_A.weight": torch.ones(2, 64)}
    refused(Half(), tensors, "'down.lora_A.weight'", "merge")
    assert updating(model := Half()).install(PARTIAL).unread == ["down.lora_A.weight"]
    assert holds(model, cold(Half(), checkpoint(1)))


def test_a_tensor_that_nobody_reads_is_named_once(trainer, updating):
    updater = updating(Half())
    commit(trainer, checkpoint(1) | {"value_head.weight": torch.ones(4)})
    with pytest.warns(rdmad.UsageWarning, match=r"no rank reads \['value_head.weight'\]"):
        updater.install(NEWEST)
    commit(trainer, checkpoint(2) | {"value_head.weight": torch.ones(4)})
    assert updater.install(NEWEST).version == 2  # A warning is an error here.


class Layer(torch.nn.Module):
    """Quantised, with a router's bias in fp32, a buffer that is loaded and one that is not."""

    def __init__(self):
        super().__init__()
        self.proj = torch.nn.Module()
        self.proj.weight = parameter(32, 32, dtype=FP8)
        for name in ("weight_scale", "input_scale"):
            self.proj.register_parameter(name, parameter(1, dtype=torch.float32))
        self.k_scale = parameter(1, dtype=torch.float32)
        self.router_bias = parameter(8, dtype=torch.float32)
        self.register_buffer("layer_scalar", torch.ones(1))
        self.register_buffer("_made", torch.ones(1))

    def load_weights(self, weights):
        own = self.state_dict()
        for name, whole in weights:
            if whole.numel() == 1:
                own[name].fill_(whole.item())
            else:
                own[name].copy_(whole)


def layers_checkpoint():
    shapes = {name: tensor.shape for name, tensor in without(state(Layer()), "_made").items()}
    tensors = checkpoint(1, torch.float32, shapes)
    return tensors | {"proj.weight": tensors["proj.weight"].to(FP8)}


def started_from(folder, tensors):
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    engine = Watched(Layer())
    engine.folder = folder
    return engine


@pytest.mark.parametrize("name", ["layer_scalar", "proj.input_scale", "proj.weight_scale"])
def test_a_missing_buffer_or_static_scale(refused, name):
    refused(Layer(), without(layers_checkpoint(), name), f"['{name}'] unfilled")


def test_a_kv_scale_is_needed_if_the_checkpoint_has_it(trainer, refused, updating, tmp_path):
    lacking = without(layers_checkpoint(), "k_scale")
    refused(started_from(tmp_path, layers_checkpoint()), lacking, "['k_scale'] unfilled")
    updating(engine := started_from(tmp_path, lacking)).install(NEWEST)
    assert holds(engine.model, cold(Layer(), lacking))


def test_with_no_checkpoint_the_first_version_shows_what_is_needed(trainer, updating):
    updater = updating(Layer())
    commit(trainer, layers_checkpoint())
    updater.install(NEWEST)
    commit(trainer, without(layers_checkpoint(), "k_scale"))
    with raises(rdmad.InvalidArgumentError, "['k_scale'] unfilled"):
        updater.install(NEWEST)


def test_a_token_file_is_not_taken_for_the_checkpoint(refused, tmp_path):
    engine = started_from(tmp_path, {"k_scale": torch.ones(1)})
    refused(engine, without(layers_checkpoint(), "router_bias"), "['router_bias'] unfilled")


def test_a_rounded_tensor_unless_the_checkpoint_is_so(trainer, refused, updating, tmp_path):
    rounded = layers_checkpoint() | {"router_bias": torch.randn(8).bfloat16()}
    for model in (Layer(), started_from(tmp_path, layers_checkpoint())):
        refused(model, rounded, "'router_bias' as bfloat16", '"*router_bias": "float32"')
    updating(engine := started_from(tmp_path, rounded)).install(NEWEST)
    assert holds(engine.model, cold(Layer(), rounded))


def test_with_no_checkpoint_only_the_engine_can_excuse_a_narrow_tensor(refused, updating):
    class Widening(Watched):
        def published_dtype(self, name):
            return torch.bfloat16 if name == "layer_scalar" else None

    narrow = layers_checkpoint() | {"layer_scalar": torch.randn(1).bfloat16()}
    refused(Layer(), narrow, "'layer_scalar' as bfloat16", "may have been rounded", "folder")
    updating(engine := Widening(Layer())).install(NEWEST)
    assert holds(engine.model, cold(Layer(), narrow))


@pytest.mark.parametrize("request_", [NEWEST, PARTIAL])
def test_an_unquantised_weight_into_an_fp8_layer(refused, request_):
    wide = layers_checkpoint() | {"proj.weight": torch.ones(32, 32).bfloat16()}
    refused(Layer(), wide, "'proj.weight' as bfloat16", "fp8=", request=request_)


def test_an_fp8_weight_is_not_updated_without_its_scales(refused):
    part = {"proj.weight": layers_checkpoint()["proj.weight"]}
    refused(Layer(), part, "'proj.weight_scale'", "cannot keep", request=PARTIAL)


def test_a_write_that_the_engine_would_discard(refused):
    class Forgetful(Watched):
        def would_lose(self, slot):
            return "it goes nowhere" if slot is self.model.experts else None

    for request in (NEWEST, PARTIAL):
        refused(Forgetful(Half()), checkpoint(1), "'experts': it goes nowhere", request=request)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w2_weight = torch.nn.Parameter(torch.zeros(4, 4, 4))  # With a row of padding.

    def load_weights(self, weights):
        for name, whole in weights:
            self.w2_weight.data[int(name), :3].copy_(whole[:, 1:].t().contiguous())


def test_padded_experts_load_but_not_a_missing_or_oversized_one(trainer, refused, updating):
    experts = {str(i): torch.randn(4, 4) for i in range(4)}  # Case 34
    refused(Experts(), without(experts, "3"), "unfilled")
    refused(Experts(), experts | {"3": torch.ones(5, 4)}, "loader refuses")
    commit(trainer, experts)
    updating(model := Experts()).install(NEWEST)
    assert holds(model, cold(Experts(), experts))
