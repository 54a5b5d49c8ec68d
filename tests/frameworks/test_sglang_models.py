"""The table's models in real SGLang servers, which must end up as a cold start would leave them."""

import pytest

from tests.frameworks.checkpoints import weights
from tests.frameworks.models import MODELS, WIDENED_MODELS
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.lab import FLAGS
from tests.frameworks.sglang_on_cpu.server import IS_OLD
from tests.frameworks.skips import Gap


def list_cases():
    for name, model in MODELS.items():
        for layout in ("tp1", "tp2", "ep2")[: 2 + model.has_experts]:
            marks = [Gap.NO_GPT_OSS_EP.mark((name, layout) == ("gpt-oss", "ep2"))]
            marks += [pytest.mark.short] * ((name, layout) == ("deepseek-v3-mtp", "ep2"))
            yield pytest.param(name, layout, marks=marks)
    yield from (("qwen3", "pp2"), ("qwen3", "dp-attention"), ("deepseek-v3", "pp2"))


def check(sglang, model, *flags, **options):
    expected = sglang.cold_weights(model, 2, *flags, **options)

    server = sglang.from_files(model, *flags, **options)
    addresses = server.call(probes.addresses)
    assert server.weights() != expected
    for step in (1, 2):
        sglang.push(model, step)
        server.update(version=step)
    assert server.weights() == expected
    assert server.call(probes.addresses) == addresses
    assert "Verified" in server.log
    assert "FallbackWarning" not in server.log
    server.kill()

    server = sglang.from_rdmad(model, {}, *flags, **options).started()
    assert server.weights() == expected
    sglang.push(model, 1, version=3)
    server.update(version=3)
    assert server.weights() != expected
    sglang.push(model, 2, version=4)
    server.update()
    assert server.weights() == expected


@pytest.mark.parametrize(("model", "layout"), list(list_cases()))
def test_an_update_or_a_start_equals_a_cold_load(sglang, model, layout):  # CURRENT
    check(
        sglang, model, *FLAGS.get(model, ()), layout=layout, mocks=[probes.convert_fp8_for_cutlass]
    )


def test_so_does_a_model_that_the_server_quantises(sglang):
    check(sglang, "qwen3", "--quantization=fp8", layout="tp2")


def test_so_does_one_whose_layers_are_wrapped_for_lora(sglang):
    lora = "--enable-lora", "--max-lora-rank=8", "--lora-target-modules=all"
    flags = *lora, "--lora-backend=torch_native"
    check(sglang, "qwen3-static-fp8", *flags, mocks=[probes.convert_fp8_for_cutlass])


@pytest.mark.parametrize("model", WIDENED_MODELS)
def test_what_sglang_widens_is_not_taken_for_rounded(sglang, model):
    sglang.push(model, 1)
    flags, mocks = FLAGS.get(model, ()), [probes.mock_current_device] * IS_OLD
    server = sglang.from_rdmad(model, {}, *flags, mocks=mocks).started()
    assert server.weights() == sglang.cold_weights(model, 1, *flags, mocks=mocks)


def test_a_copy_that_the_first_step_makes_is_updated_too(sglang):  # CURRENT
    """0.5.12 keeps one of the router's weight."""
    with sglang.cold("glm4-moe", 1) as cold:
        expected = cold.generate()["output_ids"], cold.weights()
    server = sglang.from_files("glm4-moe")
    server.generate()
    addresses = server.call(probes.addresses)
    sglang.push("glm4-moe", 1)
    server.update(version=1)
    assert (server.generate()["output_ids"], server.weights()) == expected
    assert server.call(probes.addresses) == addresses


def test_a_loader_that_sglang_says_must_run_does(sglang):  # CURRENT
    server = sglang.from_files("qwen3")
    server.call(probes.forbid_direct_updates)
    sglang.push("qwen3", 1)
    server.update(version=1)
    assert server.call(probes.list_loaded) == [set(weights("qwen3", 1))]
    assert server.weights() == sglang.cold_weights("qwen3", 1)
