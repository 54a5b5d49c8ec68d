"""The reference workload through a transfer engine, on the ranks of torch_routes.

Memory is registered, and every batch prepared, before the first step. Each route returns when its
steps began and ended on this rank, and for how long each kept the rank from its own tensors.
"""

import os
import time

import torch.distributed as dist

import rdmad
from tests.bench.peers.layouts import Packed, blocks_of, live_arrays, rows_of, shared_views
from tests.bench.torch_routes import SERVERS, TRAINERS, this_rank


class Link:
    """One rank's engine. waves[n][i] has the blocks that wave n moves to or from that index."""

    def __init__(self, engine_type, tuning, arrays, waves):
        os.environ.update(tuning.environment)
        rank = this_rank()
        self._engine = engine_type(f"rank{dist.get_rank()}", tuning, arrays)
        self.initiates = rank.trains == tuning.writes
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (self._engine.address(), waves))
        others = [everyone[other] for other in (SERVERS if rank.trains else TRAINERS)]
        self._batches = [[] for _ in waves]
        for index, (address, theirs) in enumerate(others if self.initiates else []):
            peer = self._engine.connect(address)
            for batches, local, remote in zip(self._batches, waves, theirs, strict=True):
                batches.append(self._engine.prepare(peer, local[index], remote[rank.index]))
        self.await_sources()

    def start(self, wave):
        for batch in self._batches[wave]:
            self._engine.start(batch)

    def await_sources(self):
        self._engine.serve_until(dist.barrier(async_op=True))

    def finish(self):
        """Returns when this rank's blocks have moved. Only the passive side waits to be told."""
        self._engine.finish()
        moved = dist.barrier(async_op=True)
        if not self.initiates:
            self._engine.serve_until(moved)


def live_to_live(engine_type, tuning):
    """No snapshot and no staging, so both sides stand still throughout."""

    def route(_step):
        link.start(0)
        for each in packed:
            each.fill()
        if not tuning.by_rows and not tuning.writes:
            link.await_sources()
        link.start(1)
        link.finish()

    rank = this_rank()
    contiguous, strided = zip(*(shared_views(rank, other) for other in range(2)), strict=True)
    packed = [Packed(views) for views in strided] if rank.trains and not tuning.by_rows else []
    if packed:
        strided = [each.slots for each in packed]
    waves = [
        [blocks_of(views, tuning.block_bytes) for views in contiguous],
        [rows_of(v) if tuning.by_rows else blocks_of(v, tuning.block_bytes) for v in strided],
    ]
    arrays = [*live_arrays(rank).values(), *(each.buffer for each in packed)]
    link = Link(engine_type, tuning, arrays, waves)
    spans = rank.time_steps(route)
    return spans, [end - start for start, end in spans]


def through_staging(engine_type, tuning):
    """A snapshot, a transfer and an install, as rdmad does, but still with no checksum.

    The snapshot is laid out for its readers, so it is also the packing. Driving the transfer does
    not count as being held up, because another thread could do it.
    """

    def copy(direction):
        began = time.monotonic()
        for each in packed:
            direction(each)
        held.append(time.monotonic() - began)

    def route(_step):
        if rank.trains:
            copy(Packed.fill)
        if not tuning.writes:
            link.await_sources()
        link.start(0)
        link.finish()
        if not rank.trains:
            copy(Packed.install)

    rank, held = this_rank(), []
    views = [shared_views(rank, other) for other in range(2)]
    packed = [Packed(contiguous + strided) for contiguous, strided in views]
    wave = [blocks_of([each.buffer], tuning.block_bytes) for each in packed]
    link = Link(engine_type, tuning, [each.buffer for each in packed], [wave])
    return rank.time_steps(route), held


def through_rdmad(trainer_socket, server_socket, change_one_in):
    """As torch_routes' own, with the pull in its two halves so that the install can be timed."""

    def route(step):
        if rank.trains:
            began = time.monotonic()
            client.push("m", rank.state, version=step, rank=rank.index, world_size=2)
            held.append(time.monotonic() - began)
            return
        with client.stage("m", rank.state, version=step) as staged:
            staged.wait()
            began = time.monotonic()
            staged.install()
            held.append(time.monotonic() - began)

    rank, held = this_rank(), []
    with rdmad.connect(trainer_socket if rank.trains else server_socket) as client:
        return rank.time_steps(route, change_one_in=change_one_in), held
