"""An inference engine's updates on torch's CUDA tensors. The loader is our own, not an engine's.

RDMAD_TEST_DEVICE=cpu rehearses this script where there is no GPU, and proves nothing about one.
"""

import contextlib
import os
import statistics
import time
import unittest

import torch
from cluster import Cluster

import rdmad
from rdmad._serving.engine import Engine
from rdmad._serving.follower import Follower, State
from rdmad._serving.request import Request
from rdmad._serving.updater import Updater

DEVICE = os.environ.get("RDMAD_TEST_DEVICE", "cuda")
LAYERS, WIDTH = (32, 4096) if DEVICE == "cuda" else (2, 64)
NEWEST = Request(model="m")
needs_gpu = unittest.skipUnless(DEVICE == "cuda", "this is a rehearsal")


def checkpoint(step):
    generator = torch.Generator(DEVICE).manual_seed(step)
    shapes = {"gate": (2 * WIDTH, WIDTH), "up": (2 * WIDTH, WIDTH), "down": (WIDTH, 2 * WIDTH)}
    shapes["scale"] = (1,)
    return {
        f"{layer}.{key}.weight": torch.randn(shape, generator=generator, device=DEVICE).bfloat16()
        for layer in range(LAYERS)
        for key, shape in shapes.items()
    }


class Rank(torch.nn.ModuleList):
    """The second of two tensor-parallel ranks. Unless it is in bf16, its loader must cast."""

    def __init__(self, dtype):
        shapes = {"gate_up": (2 * WIDTH, WIDTH), "down": (WIDTH, WIDTH), "scale": (1,)}
        super().__init__(
            torch.nn.ParameterDict(
                {key: torch.zeros(s, dtype=dtype, device=DEVICE) for key, s in shapes.items()}
            )
            for _ in range(LAYERS)
        )

    @torch.no_grad()
    def load_weights(self, weights):
        for name, whole in weights:
            number, key, _ = name.split(".")
            layer = self[int(number)]
            if key == "scale":
                layer.scale.fill_(whole.item())
            elif key == "down":
                layer.down.copy_(whole.to(layer.down.device)[:, WIDTH:])
            else:
                layer.gate_up.chunk(2)[key == "up"].copy_(whole[WIDTH:])


class Checks(unittest.TestCase):
    def start(self, dtype, *flags):
        node = self.enterContext(Cluster()).alone("a", *flags)
        os.environ["RDMAD_SOCKET"] = str(node.socket)
        self.trainer, self.model = self.enterContext(rdmad.connect()), Rank(dtype)
        self.updater = self.enterContext(contextlib.closing(Updater(Engine(self.model))))

    def push(self, step):
        self.trainer.push("m", checkpoint(step), version=step).wait_committed()

    def assert_holds(self, step):
        cold = Rank(self.model[0].down.dtype)
        cold.load_weights(checkpoint(step).items())
        self.assertTrue(all(map(torch.equal, self.model.parameters(), cold.parameters())))

    def update(self, dtype, *flags):
        self.start(dtype, *flags)
        pauses = []
        for step in range(1, 7):
            self.push(step)
            self.updater.stage(NEWEST, wait=True)
            with self.no_pageable_copies() if step == 6 else contextlib.nullcontext():
                report = self.updater.install(NEWEST)
            pauses.append(report.install_seconds)
            self.assert_holds(step)
        print(
            f"[{report.bytes / 1e9:.2f} GB, {report.gpu_bytes / report.bytes:.0%} on the GPU: "
            f"{statistics.median(pauses[2:5]) * 1e3:.1f} ms, and {pauses[0]:.1f} s with the proof]",
            end=" ",
            flush=True,
        )

    @contextlib.contextmanager
    def no_pageable_copies(self):
        with torch.profiler.profile() as profile:
            yield
        self.assertEqual([e.name for e in profile.events() if "Pageable -> " in e.name], [])

    def test_plain_copies(self):
        self.update(torch.bfloat16, "--gpu-memory=16GiB")

    def test_through_the_loader(self):
        self.update(torch.float16, "--gpu-memory=16GiB")

    @needs_gpu
    def test_plain_copies_from_pinned_memory(self):
        self.update(torch.bfloat16, "--gpu-memory=0")

    @needs_gpu
    def test_through_the_loader_from_pinned_memory(self):
        self.update(torch.float16, "--gpu-memory=0")

    @needs_gpu
    def test_a_followers_cuda_graph_sees_each_version(self):
        self.start(torch.bfloat16)
        graph, follower = torch.cuda.CUDAGraph(), Follower(self.updater, NEWEST)
        self.addCleanup(follower.close)
        with torch.no_grad(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            doubled = self.model[-1].down * 2
        for step in (1, 2):
            self.push(step)
            deadline = time.monotonic() + 60
            while follower.advance() is not State.READY:
                self.assertLess(time.monotonic(), deadline)
            self.assertEqual(follower.switch().version, step)
            graph.replay()
            expected = checkpoint(step)[f"{LAYERS - 1}.down.weight"][:, WIDTH:] * 2
            self.assertTrue(doubled.equal(expected))


if __name__ == "__main__":
    unittest.main()
