"""The time that a server stands still in a steady step, with tensors too small to matter."""

import functools
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import rdmad
from tests.bench.targets import WARM_UPS
from tests.python.ranks import Ranks
from tools.cluster import Cluster

TENSORS = 140_000
STEPS = WARM_UPS + 3
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
EXPERTS_IN_A_LAYER = 256


def make_model(tensors):
    """A mixture of experts, with a module for each weight of 64 bytes, and for each expert."""
    weight = functools.partial(nn.Linear, 4, 4, bias=False)
    experts = [
        nn.ModuleDict({name: weight() for name in PROJECTIONS[: tensors - first]})
        for first in range(0, tensors, len(PROJECTIONS))
    ]
    starts = range(0, len(experts), EXPERTS_IN_A_LAYER)
    return nn.ModuleList(nn.ModuleList(experts[i : i + EXPERTS_IN_A_LAYER]) for i in starts)


def time_pauses(client, source, into, *, subscribe):
    """Returns the median seconds of `install()`. For a subscription, `wait()` is before it."""
    seconds = []
    updates = client.subscribe("m", into) if subscribe else None
    if updates and client.versions("m"):
        updates.wait().close()
    for _ in range(STEPS):
        version = client.push("m", source).version
        with updates.wait() if updates else client.stage("m", into, version=version) as staged:
            assert staged.wait().version == version
            began = time.perf_counter()
            staged.install()
            seconds.append(time.perf_counter() - began)
    if updates:
        updates.close()
    return statistics.median(seconds[WARM_UPS:])


def time_destinations(socket, tensors):
    """Returns the pause, by kind of destination and by call."""
    model = make_model(tensors)
    source = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    alone = DeviceMesh("cpu", [0], _init_backend=False)
    destinations = {
        "a module": lambda: model,
        "its state_dict()": model.state_dict,
        "a dict of buffers": lambda: {name: tensor.clone() for name, tensor in source.items()},
        "a dict of DTensors": lambda: {  # Detached, as those of a state_dict() are.
            name: DTensor.from_local(tensor.clone(), alone, [Shard(0)]).detach()
            for name, tensor in source.items()
        },
        "a dict of views": lambda: {name: tensor.clone()[:] for name, tensor in source.items()},
    }
    seconds = {}
    with rdmad.connect(socket) as client:
        for kind, make in destinations.items():
            into = make()
            for call in ("stage", "subscribe"):
                seconds[kind, call] = time_pauses(client, source, into, subscribe=call != "stage")
    return seconds


def bench_pause(targets, tensors=TENSORS):
    print(f"The whole pause, for each of {tensors} tiny tensors", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Ranks(1, f"{scratch}/store") as rank,
        Cluster() as cluster,
    ):
        (pauses,) = rank.run(time_destinations, cluster.alone("both").socket, tensors)
    for (kind, call), seconds in pauses.items():
        each = seconds / tensors * 1e6
        targets.check(f"{call} into {kind}, under 1 us each", f"{each:.2f} us", each < 1)
