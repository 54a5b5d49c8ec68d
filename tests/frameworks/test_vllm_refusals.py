"""What would leave vLLM unlike a cold start is refused before the first write (CURRENT, WHOLE)."""

import pytest
import torch

import rdmad
from tests.frameworks.checkpoints import publish, weights
from tests.frameworks.skips import Gap
from tests.frameworks.vllm_on_cpu import IS_OLD
from tests.frameworks.vllm_ranks import MODES, differences
from tests.python.helpers import raises

pytestmark = pytest.mark.short


def without(tensors, suffix):
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(suffix)}
    assert len(kept) < len(tensors)
    return kept


def assert_refused(workers, version, *phrases, kind=rdmad.InvalidArgumentError, **options):
    before = workers.state()
    with raises(kind, *phrases):
        workers.call("rdmad_install", version=version, **options)
    assert differences(workers.state(), before) == []


@pytest.mark.parametrize("step", [0, None], ids=["checkpoint", "no-checkpoint"])
def test_a_router_bias_that_was_rounded(vllm, daemon, step):
    tensors = {name: tensor.bfloat16() for name, tensor in weights("deepseek-v3", 1).items()}
    workers = vllm.start("deepseek-v3", step, load_format="dummy")
    assert_refused(workers, publish(daemon, tensors), "e_score_correction_bias", "rounded")


def test_float32_weights_are_narrowed_as_a_cold_start_would(vllm, daemon):
    cold = vllm.cold("deepseek-v3", 1)
    tensors = {name: tensor.float() for name, tensor in weights("deepseek-v3", 1).items()}
    workers = vllm.start("deepseek-v3")
    workers.call("rdmad_install", version=publish(daemon, tensors))
    assert differences(workers.state(), cold) == []


@pytest.mark.parametrize("has_scales", [True, False], ids=["with-scales", "without-scales"])
@pytest.mark.parametrize("model", ["qwen3", "qwen3-moe"])
def test_fp8_weights_for_an_unquantised_model(vllm, daemon, model, has_scales):
    tensors = weights(f"{model}-block-fp8", 1)
    version = publish(daemon, tensors if has_scales else without(tensors, "_scale_inv"))
    assert_refused(vllm.start(model), version, "scale")


def test_unquantised_weights_for_an_fp8_model(vllm, daemon):
    tensors = weights("qwen3-block-fp8", 1) | weights("qwen3", 1)
    assert_refused(vllm.start("qwen3-block-fp8"), publish(daemon, tensors), "fp8=")


LOADED_BUT_EASILY_MISSED = [
    ("gemma4", "layer_scalar"),
    ("qwen3-static-fp8", "input_scale"),
    ("qwen3-static-fp8", "v_scale"),
    ("qwen3-block-fp8", "weight_scale_inv"),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("model", "suffix"), LOADED_BUT_EASILY_MISSED)
def test_an_update_that_lacks_a_buffer_or_a_scale(vllm, daemon, model, suffix, mode):
    version = publish(daemon, without(weights(model, 1), suffix))
    assert_refused(vllm.start(model, reload_mode=mode), version, suffix)


@pytest.mark.parametrize(("model", "suffix"), LOADED_BUT_EASILY_MISSED)
def test_a_start_that_lacks_a_buffer_or_a_scale(vllm, daemon, model, suffix):
    publish(daemon, without(weights(model, 1), suffix))
    with raises(rdmad.InvalidArgumentError, suffix):
        vllm.start(model, load_format="rdmad")


@pytest.mark.parametrize(("layout", "name"), [("ep2", "experts.3.up_proj"), ("pp2", "lm_head")])
def test_what_one_rank_lacks_stops_both(vllm, daemon, layout, name):
    version = publish(daemon, without(weights("qwen3-moe", 1), f"{name}.weight"))
    assert_refused(vllm.start("qwen3-moe", 0, layout), version, "unfilled", kind=rdmad.Error)


@pytest.mark.parametrize("strict", [True, False])
def test_experts_under_names_that_the_loader_does_not_know(vllm, daemon, strict):
    tensors = {name.replace(".w1.", ".w9."): t for name, t in weights("mixtral", 1).items()}
    assert_refused(vllm.start("mixtral"), publish(daemon, tensors), "w9", strict=strict)


@Gap.NO_BF16_GPT_OSS.mark(IS_OLD)
def test_writes_that_a_layerwise_reload_would_discard(vllm, daemon):
    """gpt-oss's loader writes past `weight_loader`, and this kernel rules out a reload in place."""
    workers = vllm.start("gpt-oss", reload_mode="layerwise", moe_backend="flashinfer_cutlass")
    assert_refused(workers, publish(daemon, weights("gpt-oss", 1)), "layerwise")


@Gap.NO_EPLB.mark(IS_OLD)
def test_experts_that_are_balanced(vllm, daemon):
    over_gloo = {"communicator": "torch_gloo", "use_async": False}
    workers = vllm.start("qwen3-moe", 0, "ep2", enable_eplb=True, eplb_config=over_gloo)
    version = publish(daemon, weights("qwen3-moe", 1))
    assert_refused(workers, version, "--enable-eplb", kind=rdmad.FailedPreconditionError)


def test_a_partial_update_of_a_fused_layer_keeps_the_rest(vllm, daemon):
    query = "model.layers.0.self_attn.q_proj.weight"
    workers = vllm.start("qwen3", reload_mode="layerwise")
    before, version = workers.state(), publish(daemon, {query: weights("qwen3", 1)[query]})
    assert_refused(workers, version, "unfilled")
    workers.call("rdmad_install", version=version, strict=False)
    fused = "model.layers.0.self_attn.qkv_proj.weight"
    assert differences(workers.state(), before) == [(0, fused)]
    parts = [
        weights("qwen3", s)[query.replace("q_", k)] for s, k in [(1, "q_"), (0, "k_"), (0, "v_")]
    ]
    assert workers.run(read, fused) == [torch.cat(parts).tolist()]


def read(worker, name):
    return worker.model_runner.get_model().get_parameter(name).tolist()
