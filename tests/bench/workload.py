"""Runs workload_bench through real daemons."""

import contextlib

from tests.bench.targets import median_of
from tools.cluster import Cluster, finish, start

ROUTES = {"shm": "Same node", "tcp": "Two daemons over TCP"}


@contextlib.contextmanager
def daemons_for(transport, *flags):
    """Yields the trainer's daemon and the inference's."""
    with Cluster() as cluster:
        if transport == "shm":
            yield [cluster.alone("both", *flags)] * 2
        else:
            names = ("trainer", "inference")
            yield [cluster.node(name, "--transports=tcp", *flags) for name in names]


def run_workload(daemons, **settings):
    """Returns the model's size, and the median of each figure of a step."""
    trainer, inference = daemons
    words = [f"{name}={value}" for name, value in settings.items()]
    result = finish(start("workload_bench", trainer.socket, inference.socket, *words))
    steps = result.pop("steps")
    assert {step["transport"] for step in steps} == {"shm" if trainer is inference else "tcp"}
    fields = ("seconds", "push_seconds", "install_seconds", "wire_bytes")
    return result | {"cold": steps[0]["seconds"]} | {f: median_of(steps, f) for f in fields}


def measure(transport, *flags, **settings):
    with daemons_for(transport, *flags) as daemons:
        return run_workload(daemons, **settings)
