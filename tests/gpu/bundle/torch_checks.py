"""Syncs of torch's CUDA tensors, through real daemons.

RDMAD_TEST_DEVICE=cpu rehearses this script where there is no GPU, and proves nothing about one.
"""

import asyncio
import os
import time
import unittest
import warnings

import torch
from cluster import Cluster
from fp8_reference import all_quantised

import rdmad

DEVICE = os.environ.get("RDMAD_TEST_DEVICE", "cuda")
SHAPES = {"embed": (30_000, 1024), "down": (1024, 3072), "odd": (7, 6), "norm": (1024,)}
BUSY_CYCLES = 500_000_000
needs_gpu = unittest.skipUnless(DEVICE == "cuda", "this is a rehearsal")


def weights(step, dtype=torch.bfloat16):
    generator = torch.Generator(DEVICE).manual_seed(step)
    return {
        name: torch.randn(shape, generator=generator, device=DEVICE).to(dtype)
        for name, shape in SHAPES.items()
    }


def share(tensors, rank, by_column=()):
    """Views of one of two ranks' halves."""
    shards = {}
    for name, whole in tensors.items():
        dim = int(name in by_column)
        halves = whole.chunk(2, dim)
        offset = [0] * whole.ndim
        offset[dim] = rank * halves[0].shape[dim]
        shards[name] = rdmad.Shard(halves[rank], global_shape=whole.shape, offset=offset)
    return shards


def as_bytes(tensors):
    return {name: tensor.cpu().reshape(-1).view(torch.uint8) for name, tensor in tensors.items()}


class Checks(unittest.TestCase):
    def setUp(self):
        self.cluster = self.enterContext(Cluster())
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error", rdmad.FallbackWarning)
        # The route is this machine's matter, and `sync` judges it.
        warnings.filterwarnings("ignore", r"weights from node|.*\[gpu(direct|-far)")

    def connect(self, daemon):
        return self.enterContext(rdmad.connect(daemon.socket))

    def assert_equal(self, tensors, expected):
        self.assertEqual([name for name in expected if not tensors[name].equal(expected[name])], [])

    def reshard(self, trainer_node, server_node):
        """Two trainer ranks cast fp32, and two server ranks take other halves."""
        trainers = [self.connect(trainer_node) for _ in range(2)]
        server, served = self.connect(server_node), weights(0)
        for step in range(1, 5):
            trained = weights(step, torch.float32)
            for rank, client in enumerate(trainers):
                options = {"rank": rank, "world_size": 2, "dtype": torch.bfloat16}
                pushed = client.push("m", share(trained, rank), version=step, **options)
            for rank in range(2):
                report = server.pull("m", share(served, rank, ["down"]), version=step)
            self.assert_equal(served, weights(step))
        print(f"[{', '.join(report.bytes_by_transport)}] {report.host_staging}", end="", flush=True)
        return pushed

    def test_two_daemons(self):
        self.assertEqual(
            self.reshard(self.cluster.node("a"), self.cluster.node("b")).host_staging, ""
        )

    def test_two_daemons_through_a_folder(self):
        flags = ["--transports=disk", "--store", self.cluster.folder / "store"]
        self.reshard(self.cluster.node("a", *flags), self.cluster.node("b", *flags))

    def test_one_daemon(self):
        node = self.cluster.alone("a")
        self.assertEqual(self.reshard(node, node).host_staging, "")

    def test_fp8_has_the_bits_of_torch_on_the_cpu(self):
        client = self.connect(self.cluster.alone("a"))
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            made = weights(1, dtype)
            trained = {"down": made["down"], "odd": made["odd"], "strided": made["embed"][:999].T}
            for kind in ("block", "tensor"):
                expected = all_quantised(trained, kind)
                served = {k: torch.empty_like(v, device=DEVICE) for k, v in expected.items()}
                client.push("m", trained, fp8=kind).wait_committed()
                client.pull("m", served)
                self.assert_equal(as_bytes(served), as_bytes(expected))

    @needs_gpu
    def test_a_gpu_with_no_room(self):
        nodes = [self.cluster.node(name, "--gpu-memory=2MiB") for name in "ab"]
        self.assertIn("[gpu-full]", self.reshard(*nodes).host_staging)

    @needs_gpu
    def test_a_loader_is_given_cuda_tensors_through_a_window(self):
        trained = weights(1)
        for budget in ("1GiB", "0"):
            client = self.connect(self.cluster.alone(f"a{budget}", f"--gpu-memory={budget}"))
            client.push("m", trained, version=1)
            boxes = [
                rdmad.Want("BF16", (1000, 1024), SHAPES["embed"], (row, 0))
                for row in range(0, 30_000, 1000)
            ]
            loaded = []
            staged = client.stage("m", rdmad.Wants({"embed": boxes}, "cuda"), version=1)
            side = torch.cuda.Stream()
            with staged:
                for _, tensor in staged.read(8 * 2**20):
                    with torch.cuda.stream(side):
                        torch.cuda._sleep(BUSY_CYCLES // 100)  # The window must wait for this.
                        loaded.append(tensor.clone())
            self.assertTrue(torch.cat(loaded).equal(trained["embed"]))

    @needs_gpu
    def test_the_current_stream_is_followed(self):
        client = self.connect(self.cluster.alone("a"))
        trained, served, steps = weights(0), weights(0), [weights(1), weights(2)]
        pushes = [client.push, lambda *given: asyncio.run(client.push_async(*given))]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for push, stepped in zip(pushes, steps, strict=True):
                torch.cuda._sleep(BUSY_CYCLES)
                torch._foreach_copy_(list(trained.values()), list(stepped.values()))
                push("m", trained).wait_committed()
                before = served["norm"].clone()
                torch.cuda._sleep(BUSY_CYCLES)
                seen = served["norm"].clone()
                client.pull("m", served)
                self.assertTrue(seen.equal(before))
                self.assert_equal(served, stepped)

    @needs_gpu
    def test_a_cuda_graph_sees_each_install(self):
        client, served, graph = (
            self.connect(self.cluster.alone("a")),
            weights(0),
            torch.cuda.CUDAGraph(),
        )
        with torch.cuda.graph(graph):
            doubled = served["norm"] * 2
        for step in (1, 2):
            client.push("m", weights(step), version=step)
            client.pull("m", served, version=step)
            graph.replay()
            self.assertTrue(doubled.equal(weights(step)["norm"] * 2))

    def test_weights_that_are_freed_and_allocated_again(self):
        client, served = self.connect(self.cluster.alone("a")), weights(0)
        client.push("m", weights(1), version=1)
        with client.stage("m", served, version=1) as staged:
            staged.wait()
            for tensor in served.values():
                tensor.untyped_storage().resize_(0)
            torch.cuda.empty_cache()
            self.assertRaises(rdmad.InvalidArgumentError, staged.install)
            served |= weights(0)
            staged.install()
        self.assert_equal(served, weights(1))

    @needs_gpu
    def test_memory_comes_back(self):
        node, trained = self.cluster.alone("a"), weights(1)
        client = self.connect(node)
        client.push("m", trained).wait_committed()
        taken, deadline = torch.cuda.mem_get_info()[0], time.monotonic() + 10
        node.ctl("rm", "m")
        while torch.cuda.mem_get_info()[0] < taken + trained["embed"].nbytes:
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.1)


if __name__ == "__main__":
    unittest.main()
