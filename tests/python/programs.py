"""Real processes that a test drives line by line, as trainers and servers of separate jobs."""

import json

import rdmad
from tests.python.helpers import start_script

# Each has a one-layer model, and reports what that computes, so a test compares forward passes.
_SOURCE = """
import json, sys, warnings
import numpy as np, rdmad

client, w = rdmad.connect(), np.zeros((2, 4))
warnings.simplefilter("always")
warnings.showwarning = lambda message, *_: print(json.dumps({"warning": str(message)}))

def forward():
    return (w @ np.full(4, 0.25)).tolist()

def push(value, version=None, rank=0, ranks=1, wait=True, **options):
    rows = 2 // ranks
    shard = rdmad.Shard(np.full((rows, 4), float(value)), (2, 4), (rank * rows, 0))
    pushed = client.push("m", {"w": shard}, version=version, rank=rank, world_size=ranks, **options)
    if wait:
        pushed.wait_committed()
    return pushed

def pull(version=None, timeout=30, **options):
    client.pull("m", into={"w": w}, version=version, timeout=timeout, **options)
    return forward()

def install(staged):
    staged.install()
    return forward()

for line in sys.stdin:
    name, _, expression = line.rpartition(":=")
    try:
        globals()[name.strip() or "_"] = value = eval(expression)
        print(json.dumps({"value": value}, default=repr))
    except rdmad.Error as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}))
"""


class Program:
    def __init__(self, daemon, **variables):
        self.process = start_script(_SOURCE, daemon, **variables)
        self.warnings = []

    def send(self, expression):
        """`name := expression` keeps the value for later lines."""
        self.process.stdin.write(expression + "\n")
        self.process.stdin.flush()

    def next_warning(self):
        return self._read()["warning"]

    def result(self):
        while "warning" in (answer := self._read()):
            self.warnings.append(answer["warning"])
        if "error" in answer:
            raise getattr(rdmad, answer["error"])(answer["message"])
        return answer["value"]

    def __call__(self, expression):
        self.send(expression)
        return self.result()

    def end(self):
        """As a script does that comes to its last line."""
        _, errors = self.process.communicate(timeout=60)
        assert (self.process.returncode, errors) == (0, "")

    def kill(self):
        with self.process:
            self.process.kill()

    def _read(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)
