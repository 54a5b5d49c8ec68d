"""Runs workload_bench through real daemons."""

import contextlib
import statistics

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
    """Returns the model's size, the seconds of the early steps, and the median of each figure."""
    trainer, inference = daemons
    words = [f"{name}={value}" for name, value in settings.items()]
    result = finish(start("workload_bench", trainer.socket, inference.socket, *words))
    steps = result.pop("steps")
    assert {step["transport"] for step in steps} == {"shm" if trainer is inference else "tcp"}
    fields = ("seconds", "push_seconds", "transfer_seconds", "install_seconds", "wire_bytes")
    early = {name: steps[i]["seconds"] for i, name in enumerate(("first", "second", "third"))}
    return result | early | {f: median_of(steps, f) for f in fields}


def medians(rounds):
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def measure(transport, *flags, **settings):
    with daemons_for(transport, *flags) as daemons:
        return run_workload(daemons, **settings)
