"""An adapter that vLLM would pad, crop or skip is refused, and the last one stays (WHOLE)."""

from unittest import mock

import pytest
import torch

import rdmad
from tests.frameworks.checkpoints import adapter_weights, publish_adapter
from tests.frameworks.vllm_on_cpu import IS_OLD
from tests.python.helpers import raises

pytestmark = pytest.mark.short
LAYER = "base_model.model.model.layers.1"


def add(worker, path):
    from vllm.lora.request import LoRARequest

    from rdmad.vllm import _calls

    _calls.add_lora(worker, LoRARequest("tuned", 1, path))


def add_from_folder(worker, folder):
    from vllm.lora.request import LoRARequest

    worker.add_lora(LoRARequest("tuned", 1, str(folder)))
    worker.pin_lora(1)


def add_with_a_full_gpu_on_rank_1(worker, path):
    layer = list(worker.model_runner.lora_manager._adapter_manager.modules.values())[4]
    failures, set_lora = [torch.OutOfMemoryError("it is full")] * worker.rank, layer.set_lora

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        set_lora(*arguments)

    with mock.patch.object(layer, "set_lora", fail_once):
        add(worker, path)


def in_use(worker):
    """What the kernels would read, and which adapters vLLM has and pins."""
    cache = worker.model_runner.lora_manager._adapter_manager
    slots = [
        tensor
        for layer in cache.modules.values()
        for key, value in vars(layer).items()
        if key.endswith(("a_stacked", "b_stacked"))
        for tensor in value
    ]
    sums = [tensor.double().sum().item() for tensor in slots]
    return sums, list(cache.lora_index_to_id), set(cache._registered_adapters.pinned_items)


def resized(tensors, layer):
    """Yields them with that layer's inputs or outputs halved or doubled."""
    for factor, axis in (("A", 1), ("B", 0)):
        name = f"{LAYER}.{layer}.lora_{factor}.weight"
        yield tensors | {name: tensors[name].chunk(2, axis)[0].contiguous()}
        yield tensors | {name: torch.cat([tensors[name]] * 2, axis)}


@pytest.mark.parametrize(
    ("model", "layout", "layers"),
    [
        ("qwen3", "tp2", ["self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj"]),
        ("qwen3", "pp2", ["self_attn.q_proj"]),
        ("qwen3-moe", "tp2", ["mlp.experts.3.down_proj", "mlp.experts.0.gate_proj"]),
        ("qwen3-moe", "ep2", ["mlp.experts.3.up_proj"]),
    ],
)
def test_factors_of_another_size(vllm, daemon, model, layout, layers):
    workers = vllm.start(model, 0, layout, enable_lora=True)
    workers.run(add, publish_adapter(daemon, adapter_weights(1, model)))
    before = workers.run(in_use)
    for layer in layers:
        for tensors in resized(adapter_weights(2, model), layer):
            with raises(rdmad.Error, layer, "which that layer is not"):
                workers.run(add, publish_adapter(daemon, tensors))
    assert workers.run(in_use) == before
    workers.run(add, publish_adapter(daemon, adapter_weights(2, model)))
    assert workers.run(in_use) != before


def test_a_kv_head_that_two_ranks_share(vllm, daemon):
    one_head = {"load_format": "dummy", "hf_overrides": {"num_key_value_heads": 1}}
    workers = vllm.start("qwen3", 0, "tp2", enable_lora=True, **one_head)
    tensors = adapter_weights(1)
    with raises(rdmad.InvalidArgumentError, "k_proj", "(256, 384)"):
        workers.run(add, publish_adapter(daemon, tensors))
    kv = [
        name for name in tensors if name.endswith(("k_proj.lora_B.weight", "v_proj.lora_B.weight"))
    ]
    workers.run(add, publish_adapter(daemon, tensors | {name: tensors[name][:128] for name in kv}))
    assert all(any(sums) for sums, _, _ in workers.run(in_use))


@pytest.mark.parametrize("layout", ["tp1", "pp2"])
def test_layers_that_no_rank_has(vllm, daemon, layout):
    workers = vllm.start("qwen3", 0, layout, enable_lora=True)
    for old, new in (("layers.1.", "layers.2."), ("model.layers", "decoder.layers")):
        tensors = {name.replace(old, new): value for name, value in adapter_weights(1).items()}
        with raises(rdmad.InvalidArgumentError, new, "would leave as they are"):
            workers.run(add, publish_adapter(daemon, tensors))


def test_an_alpha_for_each_layer_is_heeded_or_refused(vllm, daemon):
    workers = vllm.start("qwen3", enable_lora=True)
    workers.run(add, publish_adapter(daemon, adapter_weights(1)))
    plain = workers.run(in_use)
    path = publish_adapter(daemon, adapter_weights(1), alpha_pattern={"q_proj": 64})
    if IS_OLD:
        with raises(rdmad.InvalidArgumentError, "alpha_pattern"):
            workers.run(add, path)
    else:
        workers.run(add, path)
        assert workers.run(in_use) != plain


def test_a_swap_that_fails_on_one_rank_leaves_a_folders_adapter(vllm, daemon, checkpoints):
    workers = vllm.start("qwen3", 0, "tp2", enable_lora=True)
    workers.run(add_from_folder, checkpoints.adapter(1))
    before = workers.run(in_use)
    with raises(rdmad.AbortedError, "it is full"):
        workers.run(add_with_a_full_gpu_on_rank_1, publish_adapter(daemon, adapter_weights(2)))
    assert workers.run(in_use) == before
