"""vLLM's GPU worker and model runners, on tensors in host memory."""

import contextlib

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from .sleep import HostAllocator

KV_CACHE_BYTES = 16 << 20


class HostWorker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        if getattr(self, "use_v2_model_runner", True):
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Runner
        else:
            from vllm.v1.worker.gpu_model_runner import GPUModelRunner as Runner
        self.model_runner = Runner(self.vllm_config, self.device)
        HostAllocator(self).install()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        return KV_CACHE_BYTES

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0, encoder=0)
