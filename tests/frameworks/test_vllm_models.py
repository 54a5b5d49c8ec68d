"""Each model of the table, in vLLM's workers, must end up as vLLM's own loader would leave it."""

import pytest

from tests.frameworks.checkpoints import publish, weights
from tests.frameworks.models import MODELS, WIDENED_MODELS
from tests.frameworks.skips import Gap
from tests.frameworks.vllm_on_cpu import IS_OLD
from tests.frameworks.vllm_ranks import LAYOUTS, MODES, differences


def list_cases():
    for name, model in MODELS.items():
        # vLLM's Gemma 4 has no pipeline stages where it has embeddings for each layer.
        unfit = {"pp2"} if name == "gemma4" else set()
        unfit |= set() if model.has_experts else {"ep2"}
        for layout in [layout for layout in LAYOUTS if layout not in unfit]:
            marks = [
                Gap.NO_BF16_GPT_OSS.mark(IS_OLD and name == "gpt-oss"),
                Gap.NO_VISION_STAGES.mark(IS_OLD and (name, layout) == ("qwen3-vl", "pp2")),
            ]
            if layout == ("ep2" if model.has_experts else "tp2"):
                marks.append(pytest.mark.short)
            yield pytest.param(name, layout, marks=marks)


CASES = list(list_cases())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("model", "layout"), CASES)
def test_an_update_equals_a_cold_load(vllm, daemon, model, layout, mode):
    cold = {step: vllm.cold(model, step, layout) for step in (1, 2)}
    workers = vllm.start(model, 0, layout, reload_mode=mode)
    addresses = workers.addresses()
    assert len(differences(workers.state(), cold[1])) >= len(addresses) / 2
    for step in (1, 2):  # The second reuses what the first has learned.
        workers.call("rdmad_install", version=publish(daemon, weights(model, step)))
        assert differences(workers.state(), cold[step]) == []
        assert differences(workers.addresses(), addresses) == []


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_a_start_from_rdmad_equals_a_cold_load(vllm, daemon, model, layout):
    cold = {step: vllm.cold(model, step, layout) for step in (1, 2)}
    publish(daemon, weights(model, 1))
    workers = vllm.start(model, None, layout, load_format="rdmad")
    assert differences(workers.state(), cold[1]) == []
    workers.call("rdmad_install", version=publish(daemon, weights(model, 2)))
    assert differences(workers.state(), cold[2]) == []


@pytest.mark.parametrize("model", WIDENED_MODELS)
def test_what_vllm_widens_is_not_taken_for_rounded(vllm, daemon, model):
    cold = vllm.cold(model, 1)
    publish(daemon, weights(model, 1))
    assert differences(vllm.start(model, None, load_format="rdmad").state(), cold) == []


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        # It swaps the gate and the up projection, and so keeps the shape.
        pytest.param("qwen3-moe", {"moe_backend": "flashinfer_cutlass"}, id="reordered-experts"),
        pytest.param("qwen3-static-fp8", {"kv_cache_dtype": "fp8"}, id="fp8-kv-cache"),
        pytest.param("qwen3-lone-kv-scale", {"kv_cache_dtype": "fp8"}, id="lone-kv-scale"),
    ],
)
def test_settings_that_change_what_is_loaded(vllm, daemon, model, options, mode):
    cold = vllm.cold(model, 1, **options)
    assert differences(cold, vllm.cold(model, 1)) != []
    workers = vllm.start(model, reload_mode=mode, **options)
    workers.call("rdmad_install", version=publish(daemon, weights(model, 1)))
    assert differences(workers.state(), cold) == []


@pytest.mark.parametrize("model", ["qwen3", "qwen3-tied"])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("options", [{}, {"enable_lora": True}], ids=["plain", "lora"])
def test_other_ways_to_start(vllm, daemon, model, load_format, options):
    cold = vllm.cold(model, 1, **options)
    workers = vllm.start(model, load_format=load_format, **options)
    workers.call("rdmad_install", version=publish(daemon, weights(model, 1)))
    assert differences(workers.state(), cold) == []


@pytest.mark.parametrize("model", ["qwen3", "qwen3-moe"])
def test_a_model_that_is_quantised_as_it_loads(vllm, daemon, model):
    cold = {step: vllm.cold(model, step, quantization="fp8") for step in (1, 2)}
    publish(daemon, weights(model, 1))
    workers = vllm.start(model, load_format="rdmad", quantization="fp8")
    assert differences(workers.state(), cold[1]) == []
    workers.call("rdmad_install", version=publish(daemon, weights(model, 2)))
    assert differences(workers.state(), cold[2]) == []


@pytest.mark.parametrize(
    ("model", "layout"),
    [("qwen3", "tp2"), ("qwen3", "pp2"), ("qwen3-moe", "tp2"), ("mixtral", "ep2")],
)
def test_each_of_two_ranks_fetches_half(vllm, daemon, model, layout):
    tensors = weights(model, 1)
    workers = vllm.start(model, 0, layout)
    reports = workers.call("rdmad_install", version=publish(daemon, tensors))
    half = sum(tensor.nbytes for tensor in tensors.values()) / 2
    assert [report["bytes"] for report in reports] == [pytest.approx(half, rel=0.01)] * 2
