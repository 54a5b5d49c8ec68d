"""Plain torch in place of the compiled kernels. None of this changes how a weight is loaded."""

import functools

import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own stand-ins for streams and events.

# isort: split
import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as plain_experts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_experts
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.online import fp8 as online_fp8
from vllm.model_executor.models import qwen3_vl, registry
from vllm.platforms import PlatformEnum
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu import buffer_utils


def _store_in_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """Each cache is [block, head, position in the block, channel]."""
    slots = slots[: len(key)]
    tokens = (slots >= 0).nonzero()[:, 0]
    blocks, positions = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, positions] = key[tokens]
    value_cache[blocks, :, positions] = value[tokens]


def _attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    """Causal attention, for prompts that are shorter than any sliding window."""
    assert options["s_aux"] is None, "attention sinks are not implemented"
    starts = query_start_loc.tolist()
    for blocks, length, start, end in zip(
        block_table, seq_lens.tolist(), starts, starts[1:], strict=False
    ):
        blocks = blocks[: -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1).float(),
            keys,
            values,
            visible,
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)


def _quantise(output, values, scale, *_):
    output.copy_((values.float() / scale).clamp(-448, 448))


def _scale_and_quantise(output, values, scale):
    scale.copy_(values.float().abs().max() / 448)
    _quantise(output, values, scale)


class _LoadOnlyMla(mla_attention.MLACommonImpl):
    def forward_mqa(self, *_):
        raise NotImplementedError("MLA has no kernel here")


class LoadOnlyMlaBackend(mla_attention.MLACommonBackend):
    get_name = staticmethod(lambda: "TRITON_MLA")
    get_impl_cls = staticmethod(lambda: _LoadOnlyMla)


def _choose_fp8_kernels():
    """Those that any GPU can run, for their handling of the loaded weights."""
    for kernels, prefix in [
        (linear._POSSIBLE_FP8_KERNELS, "PerTensorTorch"),
        (linear._POSSIBLE_FP8_BLOCK_KERNELS, "Triton"),
    ]:
        (kernel,) = (k for k in kernels[PlatformEnum.CUDA] if k.__name__.startswith(prefix))
        kernel.is_supported = classmethod(lambda *_, **__: (True, None))
        kernels[PlatformEnum.OOT] = [kernel]
    choice = fp8_experts.Fp8MoeBackend.TRITON, TritonExperts
    for module in (fp8, fp8_experts, online_fp8):
        module.select_fp8_moe_backend = lambda *_, **__: choice


def _choose_experts_kernel(moe_config):
    """Triton's unless one is asked for. It is not run, so only its layout of weights matters."""
    name = "triton" if moe_config.moe_backend == "auto" else moe_config.moe_backend
    return plain_experts.UnquantizedMoeBackend[name.upper()], TritonExperts


def _complete_streams():
    """Older releases' stand-ins lack what pipeline stages use."""
    stream = torch.cuda.Stream
    stream.record_event = lambda _: torch.Event()
    stream.wait_event = torch.Tensor.record_stream = lambda *_: None


@functools.cache
def install():
    cpu_attn._get_attn_isa = lambda *_: "vec"
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    cpu_attn.ops.cpu_attn_reshape_and_cache = _store_in_cache
    cpu_attn.ops.cpu_attention_with_kv_cache = _attend
    mla_attention.get_mla_prefill_backend = lambda _: lambda **_: None
    torch.ops._C.dynamic_scaled_fp8_quant = _scale_and_quantise
    torch.ops._C.static_scaled_fp8_quant = _quantise
    _complete_streams()
    _choose_fp8_kernels()
    plain_experts.select_unquantized_moe_backend = _choose_experts_kernel
    qwen3_vl.HAS_TRITON = False  # The interpreter has no arithmetic in bfloat16.
    buffer_utils.is_uva_available = lambda: True
    # vLLM inspects each model class in a new Python, to keep CUDA out of this one. That is slow.
    registry._run_in_subprocess = lambda inspect: inspect()
