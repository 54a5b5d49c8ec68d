"""Runs verl's own workers, servers and manager under Ray, where there is no GPU.

Ray is told that it has GPUs, and verl that its device is the CPU (platform.py). The engines run as
in vllm_on_cpu and sglang_on_cpu. job.py is the driver, and probes.py is what tests run inside.
"""

import contextlib
import os
import secrets

from tests.frameworks import vllm_on_cpu
from tests.python.ranks import Ranks
from tools.cluster import Cluster

_VARIABLES = {
    "VERL_USE_EXTERNAL_MODULES": f"{__name__}.platform",
    "VERL_PLATFORM": "host",
    "VERL_ENGINE_DEVICE": "cuda",
    "VERL_HOST_DEVICES": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It then takes loopback, and looks for no route.
    "RAY_memory_monitor_refresh_ms": "0",  # It would count other programs' memory against ours.
    "RAY_worker_niceness": "0",  # By default they would hardly run on a busy machine.
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # For the probes.
    "VLLM_LOGGING_LEVEL": "WARNING",
    "PYTHONWARNINGS": "ignore",
}

_job = None  # In the driver's process.


def _start(engine, *arguments):
    global _job
    os.environ |= _VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex()}  # Or it would save one.
    vllm_on_cpu.activate()
    if engine == "sglang":
        os.environ["VERL_USE_EXTERNAL_MODULES"] += ",tests.frameworks.sglang_on_cpu.patches"
    from .job import Job

    _job = Job(engine, *arguments)


def _call(method, arguments):
    return getattr(_job, method)(*arguments)


class Driver:
    """Has the methods of `job.Job`, which runs in a process of its own, with its variables.

    Each of two actors has a daemon to itself, as on a node of its own. The rollouts share a third.
    They send no deltas, so that the bytes sent show each one's share.
    """

    def __init__(self, engine):
        self.checked = None  # The last answer that a test has compared with the actors.
        with contextlib.ExitStack() as stack:
            cluster = stack.enter_context(Cluster())
            names = "rollouts", "actor-0", "actor-1"
            daemons = [cluster.node(name, "--transports=tcp", "--delta=never") for name in names]
            self.rollout_daemon, *self.actor_daemons = daemons
            self._process = stack.enter_context(Ranks(1, cluster.folder / "driver"))
            self._process.run(_start, engine, *(str(daemon.socket) for daemon in daemons))
            stack.callback(self.close)
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def __getattr__(self, method):
        return lambda *arguments: self._process.run(_call, method, arguments)[0]

    def answer(self, tokens=8):
        self.begin_answer(tokens)
        return self.end_answer()
