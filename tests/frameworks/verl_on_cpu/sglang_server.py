"""verl's SGLang server, on the CPU."""

import multiprocessing
import os

import verl  # noqa: F401  It imports the patches, which must come before SGLang.

# isort: split
from sglang.srt.utils import kill_process_tree
from verl.workers.rollout.sglang_rollout import async_sglang_server

from tools.cluster import finish, start

_ARGUMENTS = {
    "lora_backend": "torch_native",
    "device": "cpu",
    "attention_backend": "torch_native",
    "enable_memory_saver": "false",
    "disable_piecewise_cuda_graph": "true",
    "max_total_tokens": 2048,
    "context_length": 512,
}
SETTINGS = [
    "rollout.name=sglang",
    *(f"+rollout.engine_kwargs.sglang.{key}={value}" for key, value in _ARGUMENTS.items()),
]


def _fork_from_patches(_):
    """In place of verl's set-up of the process, which looks for CUDA's kernels."""
    preload = ["tests.frameworks.sglang_on_cpu.patches", "sglang.srt.entrypoints.http_server"]
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(preload)


class Server(async_sglang_server.SGLangHttpServer):
    async def launch_server(self, **options):
        os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * len(self.workers))
        os.environ["SGLANG_OPT_SCHEDULER_SHM_SYNC"] = "0"  # Its ranks would spin as they wait.
        async_sglang_server._set_envs_and_config = _fork_from_patches
        await super().launch_server(**options)

    async def abort_all_requests(self):
        status = start("rdmactl", "status", "--json", "--socket", os.environ["RDMAD_SOCKET"])
        self._received = finish(status)["bytes_received"]
        await super().abort_all_requests()

    def received_at_stop(self):
        """By this node's daemon, when generation was last stopped."""
        return self._received

    def shut_down(self):
        kill_process_tree(os.getpid(), include_parent=False)
