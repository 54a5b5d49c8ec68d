"""The reference workload through TorchStore, as a program that writes JSON to a file.

Its clients must live in Monarch's processes, so those are the four ranks here. The trainers' two
also hold the storage volumes, so only what the servers get has to cross the network.
"""

import asyncio
import datetime
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchstore
from monarch.actor import (
    Actor,
    current_rank,
    enable_transport,
    endpoint,
    get_or_spawn_controller,
    this_host,
)
from torchstore.api import DEFAULT_TORCHSTORE_NAME
from torchstore.controller import Controller

from tests.bench.torch_routes import this_rank

CALLS_AT_ONCE = 8


def as_coroutine(plain_endpoint):
    async def call(self, *arguments, **options):
        return plain_endpoint._method(self, *arguments, **options)

    return endpoint(call)


class AsyncController(Controller):
    """TorchStore pins a Monarch that links to NVIDIA's driver. Those that load without it refuse an
    actor that has both plain and async endpoints, as this one does."""

    get_controller_strategy = as_coroutine(Controller.get_controller_strategy)
    keys = as_coroutine(Controller.keys)
    locate_volumes = as_coroutine(Controller.locate_volumes)
    notify_delete = as_coroutine(Controller.notify_delete)
    notify_put = as_coroutine(Controller.notify_put)


async def for_each_tensor(call, state):
    """Its own calls for a state dict take one tensor at a time, which is slower."""

    async def work():
        for name, tensor in remaining:
            await call(name, tensor)

    remaining = iter(state.items())
    await asyncio.gather(*(work() for _ in range(CALLS_AT_ONCE)))


class TorchStoreRank(Actor):
    @endpoint
    async def time_steps(self, store):
        number = current_rank().rank
        os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(number % 2))
        torch.set_num_threads(1)
        patience = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{store}", patience, world_size=4, rank=number)
        rank, loop, held = this_rank(), asyncio.get_running_loop(), []

        def run(call):
            began = time.monotonic()
            asyncio.run_coroutine_threadsafe(for_each_tensor(call, rank.state), loop).result()
            held.append(time.monotonic() - began)

        def route(_step):
            if rank.trains:
                run(torchstore.put)
            dist.barrier()
            if not rank.trains:
                run(torchstore.get)

        return await asyncio.to_thread(rank.time_steps, route), held


async def time_steps(store):
    processes = this_host().spawn_procs(per_host={"gpus": 4})
    trainers = processes.slice(gpus=slice(0, 2))
    await get_or_spawn_controller(DEFAULT_TORCHSTORE_NAME, AsyncController)
    await torchstore.initialize(2, torchstore.LocalRankStrategy(), mesh=trainers)
    ranks = processes.spawn("ranks", TorchStoreRank)
    spans = list((await ranks.time_steps.call(store)).values())
    await processes.stop()
    return spans


def main():
    enable_transport("tcp://127.0.0.1:0")
    with tempfile.TemporaryDirectory() as folder:
        spans = asyncio.run(time_steps(f"{folder}/store"))
    Path(sys.argv[1]).write_text(json.dumps(spans))
