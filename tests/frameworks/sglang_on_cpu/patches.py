"""Lets SGLang's official wheel run on a CPU. Import this before SGLang.

Its CPU kernels are not published, so its layers compute in plain torch. It is not told that it has
a CPU engine, so they load and convert their weights as they would for a GPU. No model, loader or
scheduler is changed.
"""

import os
import sys
import types

import torch


class MissingKernels(types.ModuleType):
    """Any name can be imported from it, and none can be called."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} is not built for this CPU")

        return kernel


def stand_in_for_missing_kernels():
    for name in ("sgl_kernel", "sgl_kernel.kvcacheio", "vllm._custom_ops"):
        sys.modules[name] = MissingKernels(name)


def pin_nothing():
    """Its LoRA code asks for pinned memory, which needs a GPU's driver."""

    def unpinned(make):
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda self: self


def use_only_gloo():
    from sglang.srt.distributed.parallel_state import GroupCoordinator as Group

    init = Group.__init__
    Group.__init__ = lambda *args, **options: init(
        *args, **options | {"use_pynccl": False, "use_custom_allreduce": False}
    )
    Group.all_gather_into_tensor = Group._all_gather_into_tensor
    Group.reduce_scatter_tensor = Group._reduce_scatter_tensor


def pad_no_sizes():
    """It would round the model's sizes up for its CPU kernels."""
    from sglang.srt.model_executor import model_runner

    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config


def skip_other_ranks_experts():
    """Expert parallelism marks them as -1, which the plain MoE takes for an index."""
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.moe.token_dispatcher import standard

    forward = fused_moe_native.moe_forward_native

    def forward_own(layer, x, chosen, config):
        out = torch.zeros_like(x)
        for weights, ids in zip(chosen.topk_weights.T, chosen.topk_ids.T, strict=True):
            own = (weights * (ids >= 0))[:, None], ids.clamp(min=0)[:, None]
            out += forward(layer, x, chosen._replace(topk_weights=own[0], topk_ids=own[1]), config)
        return out

    fused_moe_native.moe_forward_native = forward_own
    standard.get_device = lambda: "cpu"


def allow_dp_attention():
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    def copy_rows(to, source, _, offset, count, is_offset_in_source):
        first, shifted = slice(int(count)), slice(int(offset), int(offset + count))
        to_rows, source_rows = (first, shifted) if is_offset_in_source else (shifted, first)
        to[to_rows] = source[source_rows]

    dp_attention.memcpy_triton = dp_attention.memcpy_func = copy_rows
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1


def let_other_models_load():
    """Drafts, MLA, gpt-oss and Gemma 4 have no attention on a CPU, so they cannot generate."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    ATTENTION_BACKENDS["triton"] = ATTENTION_BACKENDS["torch_native"]
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])
    torch.cuda.synchronize = lambda *_: None
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
    DraftBackendFactory._create_backend = lambda *_, **__: None


os.environ |= {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
stand_in_for_missing_kernels()
pin_nothing()
use_only_gloo()
pad_no_sizes()
skip_other_ranks_experts()
allow_dp_attention()
let_other_models_load()
