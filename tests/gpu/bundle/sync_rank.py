"""A trainer or a server for the sync check. It reads commands, and answers each in JSON."""

import ctypes
import json
import random
import sys
import time
import warnings

import libcuda

import rdmad
from rdmad import _frameworks

TENSORS = 200
COLUMNS = 4096

memcmp = ctypes.CDLL(None).memcmp
memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Rank:
    """Its tensors lie end to end. A server wants every third in two boxes of columns."""

    def __init__(self, socket, size_bytes, is_server):
        self.client = rdmad.connect(socket)
        self.rows = max(1, size_bytes // (TENSORS * COLUMNS * 2))
        self.tensor_bytes = self.rows * COLUMNS * 2
        self.start = libcuda.allocate(TENSORS * self.tensor_bytes)
        self.scratch = libcuda.allocate_pinned(self.tensor_bytes)
        # Each tensor, at each step, is another stretch of this.
        noise = random.Random(0).randbytes(self.tensor_bytes + 2**16)
        self.noise = libcuda.allocate_pinned(len(noise))
        ctypes.memmove(self.noise, noise, len(noise))
        whole = (self.rows, COLUMNS)
        self.state = {}
        for index in range(TENSORS):
            width = COLUMNS // 2 if is_server and index % 3 == 0 else COLUMNS
            self.state[f"w{index}"] = [
                rdmad.Shard(
                    libcuda.Matrix(self.address(index) + 2 * column, (self.rows, width), COLUMNS),
                    whole,
                    (0, column),
                )
                for column in range(0, COLUMNS, width)
            ]
        self.wants = rdmad.Wants({name: rdmad.Want("U16", whole) for name in self.state}, device=0)

    def address(self, index):
        return self.start + index * self.tensor_bytes

    def values(self, index, step):
        return self.noise + (step * TENSORS + index) * 2

    def push(self, step):
        for index in range(TENSORS):
            libcuda.copy(self.address(index), self.values(index, step), self.tensor_bytes)
        began = time.perf_counter()
        pushed = self.client.push("m", self.state, version=step)
        stall = time.perf_counter() - began
        pushed.wait_committed()
        return {"stall": stall, "pushed_on_gpu": pushed.gpu_bytes}

    def pull(self, step):
        began = time.perf_counter()
        with self.client.stage("m", self.state, version=step) as staged:
            staged.wait()
            arrived = time.perf_counter()
            report = staged.install()
        return {
            "transfer": arrived - began,
            "pause": time.perf_counter() - arrived,
            "bytes": report.bytes,
            "staged_on_gpu": report.gpu_bytes,
            "host_staging": report.host_staging,
            "transports": sorted(report.bytes_by_transport),
            "equal": all(self.holds(index, step) for index in range(TENSORS)),
        }

    def holds(self, index, step):
        libcuda.copy(self.scratch, self.address(index), self.tensor_bytes)
        return memcmp(self.scratch, self.values(index, step), self.tensor_bytes) == 0

    def read(self, step):
        """The seconds that a loader which did nothing would take."""
        _frameworks.adopt_tensor = _frameworks.check_for_torch = lambda *given: given[-1]
        with self.client.stage("m", self.wants, version=step) as staged:
            staged.wait()
            began = time.perf_counter()
            assert sum(1 for _ in staged.read(30 * self.tensor_bytes)) == TENSORS
            return time.perf_counter() - began

    def memcpy(self, _step):
        """The seconds that the copy engine takes to bring as much from pinned memory."""
        began = time.perf_counter()
        for index in range(TENSORS):
            libcuda.copy(self.address(index), self.scratch, self.tensor_bytes)
        return time.perf_counter() - began


def main(socket, size_bytes, role):
    warnings.simplefilter("ignore", rdmad.FallbackWarning)  # The check reads `host_staging`.
    rank = Rank(socket, int(size_bytes), role == "server")
    print("null", flush=True)
    with rank.client:
        for line in sys.stdin:
            command, step = line.split()
            print(json.dumps(getattr(rank, command)(int(step))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
