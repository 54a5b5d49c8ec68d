"""Starts SGLang's servers as forks of itself, since importing SGLang takes most of a start.

Each line of its input describes a server, and it answers with that server's process group.
"""

import ctypes
import json
import multiprocessing
import os
import runpy
import signal
import sys

import torch

import tests.frameworks.sglang_on_cpu.patches  # noqa: F401
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.server import CALL

_SET_PARENT_DEATH_SIGNAL = 1


def let_tests_call_into_ranks():
    """A call comes as the closing of a session that does not exist, which reaches every rank."""
    from sglang.srt.managers.scheduler import Scheduler

    close_session = Scheduler.close_session

    def call(scheduler, request):
        if not request.session_id.startswith(CALL):
            return close_session(scheduler, request)
        name, arguments, folder = json.loads(request.session_id.removeprefix(CALL))
        path = f"{folder}/{os.getpid()}"
        result = getattr(probes, name)(scheduler, *arguments)
        torch.save((torch.distributed.get_rank(), result), path)
        return os.rename(path, f"{path}.pt")  # noqa: PTH104

    Scheduler.close_session = call


def become_server(module, arguments, variables, log, forks, mocks):
    os.setsid()
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # Its children do the same.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ |= variables
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if forks:
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *_, **__: None
    for name in mocks:
        getattr(probes, name)()
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


def main():
    import sglang.srt.entrypoints.http_server
    import sglang.srt.models.registry  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as answers:
        for line in sys.stdin:
            if (process := os.fork()) == 0:
                return become_server(**json.loads(line))
            print(process, file=answers)
    return None


let_tests_call_into_ranks()
probes.allow_pacing()
if __name__ == "__main__":
    main()
