"""The table's models in real SGLang servers, which must end up as a cold start would leave them."""

import pytest

from tests.frameworks.models import MODELS
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.lab import FLAGS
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
