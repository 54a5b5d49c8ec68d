"""Starts the processes of a job, and finds whatever they leave running."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import rdmad
from tests.system.helpers import eventually
from tools.cluster import ROOT, clean_environment

SCRIPTS = ROOT / ".venv" / "bin"

# It runs each line of its input inside the block, and answers with the line's value.
_RANK = """
import json, os, sys, numpy as np, rdmad

def push(value):
    with rdmad.connect() as client:
        client.push("m", {"w": np.full(4, value, float)}, publication=True).wait_committed()

def pull():
    with rdmad.connect() as client:
        report = client.pull("m", into={"w": (w := np.zeros(4))}, timeout=60)
    return [w.mean(), *report.bytes_by_transport]

for options in json.loads(sys.argv[1]):
    try:
        with rdmad.start_job(**options):
            print(json.dumps(os.environ["RDMAD_SOCKET"]))
            while (line := input()) != "finish":
                print(json.dumps(eval(line)))
    except rdmad.Error as error:
        sys.exit(print(json.dumps({"error": type(error).__name__, "message": str(error)})) or 1)
"""


class Launches:
    """Every process that these start inherits a mark in its environment, even a detached one."""

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def environment(self, **variables):
        path = f"{self.folder}:{SCRIPTS}:{os.environ['PATH']}"
        ours = {"TEST_JOB_MARK": self._mark, "PATH": path, "PYTHONUNBUFFERED": "1"}
        return clean_environment(**ours | variables)

    def start(self, *command, stderr=None, **variables):
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            cwd=self.folder,
            env=self.environment(**variables),
        )
        self._started.append(process)
        return process

    def rank(self, variables, *blocks, stderr=None):
        """A process that calls start_job once with each dict of arguments."""
        arguments = json.dumps(blocks or [{}])
        return Rank(self.start(sys.executable, "-c", _RANK, arguments, stderr=stderr, **variables))

    def running(self, phrase=""):
        """The pids of the marked processes whose command line has the phrase."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                is_marked = self._mark.encode() in (process / "environ").read_bytes()
                if is_marked and phrase.encode() in (process / "cmdline").read_bytes():
                    found.append(int(process.name))
        return found

    def daemons(self):
        return self.running("/rdmad\0--")

    def supervisors(self):
        return self.running("rdmad._launch.supervisor")

    def assert_nothing_left(self, *sockets):
        eventually(lambda: not self.running())
        assert [socket for socket in sockets if Path(socket).parent.exists()] == []
        assert list(self.folder.glob(".rdmad-job-*")) == []


class Rank:
    def __init__(self, process):
        self.process = process

    def answer(self):
        """The first answer in each block is the socket. An error of rdmad's is raised here."""
        answer = json.loads(self.process.stdout.readline())
        if isinstance(answer, dict) and "error" in answer:
            raise getattr(rdmad, answer["error"])(answer["message"])
        return answer

    def send(self, line):
        print(line, file=self.process.stdin, flush=True)

    def do(self, line):
        self.send(line)
        return self.answer()

    def kill(self):
        self.process.kill()
        self.process.wait()


def srun_tasks(*tasks_per_node):
    """The variables that srun gives to each task of a new step, whose nodes are all this one."""
    step = {
        "SLURM_JOB_ID": str(random.SystemRandom().getrandbits(31)),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_NODES": str(len(tasks_per_node)),
        "SLURM_STEP_NUM_TASKS": str(sum(tasks_per_node)),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, tasks_per_node)),
        "SLURMD_NODENAME": "127.0.0.1",
    }
    nodes = [node for node, tasks in enumerate(tasks_per_node) for _ in range(tasks)]
    return [step | {"SLURM_NODEID": str(node)} for node in nodes]
