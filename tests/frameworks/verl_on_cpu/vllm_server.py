"""verl's vLLM server, with a way in for tests."""

import multiprocessing
import os
import time

from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm.utils import system_utils
from vllm.v1.engine import utils

from . import probes

SETTINGS = ["rollout.name=vllm"]


def _forks():
    """Under Ray, vLLM would import everything again in its core, and again in each worker."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.frameworks.vllm_on_cpu.preload", __name__])
    return context


class Server(vLLMHttpServer):
    async def run_server(self, args):
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        utils.get_mp_context, system_utils._maybe_force_spawn = _forks, lambda: None
        await super().run_server(args)

    async def on_ranks(self, probe, *arguments):
        return await self.engine.collective_rpc(probe, args=arguments)

    def count_running(self):
        states = self.engine.output_processor.request_states.values()
        return sum(not state.is_prefilling for state in states)

    async def abort_all_requests(self, **options):
        staged = await self.on_ranks(probes.vllm_staged_bytes)
        self.stop = {"staged_bytes": staged, "began": time.monotonic()}
        return await super().abort_all_requests(**options)

    async def open_submission_gate(self):
        await super().open_submission_gate()
        self.stop["seconds"] = time.monotonic() - self.stop.pop("began")

    def last_stop(self):
        """What each rank had fetched when generation was stopped, and for how long it was."""
        return self.stop

    def shut_down(self):
        self.engine.shutdown()
