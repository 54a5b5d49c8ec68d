"""A trainer's or a server's rank, in a process of its own on a modelled host."""

import dataclasses
import functools
import math
import multiprocessing.connection
import socket
import subprocess
import sys
import traceback
import warnings
import zlib

import numpy as np

import rdmad
from tests.gpu.device_array import DeviceArray, Memory
from tools.cluster import ROOT, CommandError, clean_environment

MODEL = {"embed": (3000, 1024), "down": (1024, 2304), "odd": (7, 3), "norm": (100,)}
MODEL_BYTES = 2 * sum(map(math.prod, MODEL.values()))


def values(name, step):
    """fp16, in which all of a model's bytes depend on the step."""
    generator = np.random.default_rng([zlib.crc32(name.encode()), step])
    return generator.integers(0, 0x7C00, MODEL[name], np.uint16).view(np.float16)


class HostArray(np.ndarray):
    def get(self):
        return self

    def set(self, given):
        self[...] = given


class Rank:
    def __init__(self, path):
        self.client = rdmad.connect(path)
        self.warned = []
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: self.warned.append(str(message))
        self.state, self.slices, self.staged = {}, {}, None

    def allocate(self, rank=0, size=1, *, serving=False, device=0, devices=None, dtype="float16"):
        """A server cuts `down` by column, and keeps it transposed. A device of None is the host."""
        self.ranks = {"rank": rank, "world_size": size}
        for name, whole in MODEL.items():
            dim = int(serving and name == "down")
            share = whole[dim] if name == "norm" else -(-whole[dim] // size)
            offset, shape = [0] * len(whole), list(whole)
            offset[dim] = 0 if name == "norm" else rank * share
            shape[dim] = min(share, whole[dim] - offset[dim])
            self.slices[name] = tuple(slice(o, o + n) for o, n in zip(offset, shape, strict=True))
            size_bytes = math.prod(shape) * np.dtype(dtype).itemsize

            def arrange(flat, shape=shape, size_bytes=size_bytes, order="F" if dim else "C"):
                return flat[:size_bytes].view(dtype).reshape(shape, order=order)

            where = (devices or {}).get(name, device)
            if where is None:
                array = arrange(np.zeros(size_bytes, np.uint8)).view(HostArray)
            else:
                array = DeviceArray(Memory(size_bytes, where), arrange)
            self.state[name] = rdmad.Shard(array, global_shape=whole, offset=tuple(offset))
        self.fill(0)

    def fill(self, step, names=MODEL):
        for name in names:
            self.state[name].tensor.set(values(name, step)[self.slices[name]])

    def holds(self, step):
        return all(
            np.array_equal(shard.tensor.get(), values(name, step)[self.slices[name]])
            for name, shard in self.state.items()
        )

    def push(self, step, *, fill=True, streamed=False, **options):
        """Returns why the snapshot is on the host."""
        if fill:
            self.fill(step)
        tensors = iter(self.state.items()) if streamed else self.state
        self.handle = self.client.push("policy", tensors, version=step, **self.ranks, **options)
        self.fill(step + 1000)  # FROZEN
        return self.handle.host_staging

    def commit(self):
        self.handle.wait_committed()

    def push_and_hang(self, step):
        """Stops with a segment on loan, if the last push was streamed too."""

        def tensors():
            yield next(iter(self.state.items()))
            print("lent", flush=True)
            sys.stdin.read()

        self.client.push("policy", tensors(), version=step)

    def pull(self, step, **options):
        report = self.client.pull("policy", self.state, version=step, **options)
        assert self.holds(step)
        return dataclasses.asdict(report)

    def stage(self, step):
        self.staged = self.client.stage("policy", self.state, version=step)
        self.staged.wait()

    def install(self):
        self.staged.install()
        self.staged.close()

    def call(self, function, *arguments):
        return function(self, *arguments)

    def each_memory(self, method):
        for shard in self.state.values():
            getattr(shard.tensor.memory, method)()

    def take_warnings(self):
        taken, self.warned = self.warned, []
        return taken


class Engine:
    """Calls a Rank's methods in that process."""

    def __init__(self, daemon, **variables):
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), daemon.socket],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=ROOT,
                env=clean_environment(
                    **daemon.host.variables | variables, OPENBLAS_NUM_THREADS="1"
                ),
            )
        self._pipe = multiprocessing.connection.Connection(ours.detach())

    def send(self, method, *arguments, **options):
        self._pipe.send((method, arguments, options))

    def answer(self):
        result, error = self._pipe.recv()
        if error:
            raise CommandError(error)
        return result

    def _call(self, method, *arguments, **options):
        self.send(method, *arguments, **options)
        return self.answer()

    def __getattr__(self, method):
        return functools.partial(self._call, method)

    def kill(self):
        with self.process, self._pipe:
            self.process.kill()


def _serve(descriptor, path):
    pipe, rank = multiprocessing.connection.Connection(descriptor), Rank(path)
    while True:
        method, arguments, options = pipe.recv()
        try:
            pipe.send((getattr(rank, method)(*arguments, **options), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
