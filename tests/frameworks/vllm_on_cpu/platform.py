"""The CPU as an out-of-tree device. vLLM's own CPU platform would repack the weights."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform, PlatformEnum


class HostPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT

    @classmethod
    def check_and_update_config(cls, vllm_config):
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.HostWorker"
        parallel.disable_custom_all_reduce = True
        vllm_config.compilation_config.custom_ops = ["none"]
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 32
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla:
            return f"{__package__}.kernels.LoadOnlyMlaBackend"
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def inference_mode(cls):
        return Platform.inference_mode()

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass

    @classmethod
    def current_stream(cls):
        return torch.cuda.current_stream()

    @classmethod
    def supports_eplb(cls):
        return True

    def is_sleep_mode_available(self):
        return True
