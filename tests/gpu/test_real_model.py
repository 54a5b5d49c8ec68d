"""Qwen3-32B from FSDP to tensor parallelism, with default settings, on GPUs of 80 GB.

Each dimension of a matrix is a sixteenth of the real one, and so are half of the layers kept. The
model and the GPUs are thus both 512 times smaller. Pieces and the GPU's pages are not.
"""

import math
import zlib

import numpy as np
import pytest

import rdmad
from tests.doubles.hosts import BUSY_TURN, Gpu
from tests.gpu.device_array import DeviceArray, Memory
from tests.gpu.helpers import total, waits
from tests.hardware.lab import one_roce
from tests.system.helpers import eventually

GPU_BYTES = 80 * 2**30 // 512
STEPS = range(1, 11)
HIDDEN, HEADS, KEYS, MLP, VOCABULARY = (n // 16 for n in (5120, 8192, 1024, 25_600, 151_936))
LAYER = {  # Each one's shape, and the dimension that a server cuts.
    "input_layernorm": ((HIDDEN,), None),
    "self_attn.q_proj": ((HEADS, HIDDEN), 0),
    "self_attn.k_proj": ((KEYS, HIDDEN), 0),
    "self_attn.v_proj": ((KEYS, HIDDEN), 0),
    "self_attn.o_proj": ((HIDDEN, HEADS), 1),
    "self_attn.q_norm": ((8,), None),
    "self_attn.k_norm": ((8,), None),
    "post_attention_layernorm": ((HIDDEN,), None),
    "mlp.gate_proj": ((MLP, HIDDEN), 0),
    "mlp.up_proj": ((MLP, HIDDEN), 0),
    "mlp.down_proj": ((HIDDEN, MLP), 1),
}
MODEL = {
    "model.embed_tokens.weight": ((VOCABULARY // 2, HIDDEN), 0),
    **{f"model.layers.{i}.{name}.weight": kind for i in range(32) for name, kind in LAYER.items()},
    "model.norm.weight": ((HIDDEN,), None),
    "lm_head.weight": ((VOCABULARY // 2, HIDDEN), 0),
}
MODEL_BYTES = 2 * sum(math.prod(shape) for shape, _ in MODEL.values())


def allocate(rank, number, size, serving):
    """All in one range of GPU memory. `rank.first` is its bytes at step 0."""
    rank.ranks, boxes = {"rank": number, "world_size": size}, {}
    for name, (whole, cut) in MODEL.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).integers(
            2**16, size=whole, dtype="u2"
        )
        dim, offset = cut if serving else 0, [0] * len(whole)
        if dim is not None:
            offset[dim] = number * -(-whole[dim] // size)
            values = np.split(values, [offset[dim], offset[dim] + -(-whole[dim] // size)], dim)[1]
        boxes[name] = (values, offset)
    rank.first = np.concatenate([values.reshape(-1) for values, _ in boxes.values()])
    rank.memory, rank.state, start = Memory(rank.first.nbytes, 0), {}, 0
    for name, (values, offset) in boxes.items():

        def arrange(flat, start=start, shape=values.shape):
            return flat.view("u2")[start : start + math.prod(shape)].reshape(shape)

        rank.state[name] = rdmad.Shard(DeviceArray(rank.memory, arrange), MODEL[name][0], offset)
        start += values.size


def push(rank, step):
    """Returns the share of the snapshot that is on the GPU."""
    image = np.zeros(rank.memory.size, np.uint8)
    image.view("u2")[: rank.first.size] = rank.first + 257 * step
    rank.memory.write(image)
    handle = rank.client.push("policy", rank.state, version=step, **rank.ranks)
    return handle.gpu_bytes / rank.first.nbytes


def pull(rank, step):
    report = rank.client.pull("policy", rank.state, version=step)
    served = rank.memory.read().view("u2")[: rank.first.size]
    assert np.array_equal(served, rank.first + 257 * step)
    return report.gpu_bytes / report.bytes, report.host_staging


def each(ranks, function, *arguments):
    for rank in ranks:
        rank.send("call", function, *arguments)
    return [rank.answer() for rank in ranks]


@pytest.fixture
def job(lab, engine):
    def start(size):
        gpus = [Gpu(memory_bytes=GPU_BYTES, turn_seconds=BUSY_TURN)] * size
        nodes = lab.pair(one_roce, gpus=gpus)
        sides = [
            [engine.start(node, CUDA_VISIBLE_DEVICES=str(number)) for number in range(size)]
            for node in nodes
        ]
        for serving, ranks in enumerate(sides):
            for number, rank in enumerate(ranks):
                rank.send("call", allocate, number, size, bool(serving))
        for rank in sides[0] + sides[1]:
            rank.answer()
        return nodes, *sides

    return start


def run_steps(nodes, trainers, servers):
    """Yields what each step's pushes and pulls gave, and the bytes that NICs read from GPUs."""
    for step in STEPS:
        before = total(nodes[0].host, "from_gpu")
        pushed, pulled = each(trainers, push, step), each(servers, pull, step)
        eventually(lambda: not any(node.ctl("status")["leases"] for node in nodes))
        yield pushed, pulled, total(nodes[0].host, "from_gpu") - before
    assert [rank.take_warnings() for rank in trainers + servers] == [[]] * 2 * len(servers)


def test_with_8_and_8_every_snapshot_is_served_from_the_gpu(job):
    nodes, trainers, servers = job(8)
    for pushed, pulled, from_gpus in run_steps(nodes, trainers, servers):
        assert min(pushed) >= 1
        assert from_gpus >= MODEL_BYTES
        assert min(share for share, _ in pulled) > 0.99
    assert all(gpu["budget_bytes"] == GPU_BYTES // 10 for gpu in nodes[0].ctl("status")["gpus"])


def test_with_4_and_4_the_part_that_fits_is(job):
    fits = GPU_BYTES / 10 / (MODEL_BYTES / 4)
    nodes, trainers, servers = job(4)
    for step, (pushed, pulled, from_gpus) in enumerate(run_steps(nodes, trainers, servers)):
        # The seam lies between two pieces, each of which is an eighth of this small budget.
        assert all(7 / 8 * fits <= share <= fits for share in pushed)
        # Until the snapshot is cut for its readers, a piece is packed from half of that budget.
        assert from_gpus >= (7 / 8 if step else 1 / 3) * fits * MODEL_BYTES
        assert all(share >= 7 / 8 * fits and "[gpu-full]" in why for share, why in pulled)


def test_a_server_that_has_left_no_room_stages_in_pinned_memory(job):
    nodes, trainers, servers = job(4)
    host, daemon = nodes[1].host, nodes[1].process
    for number in range(4):  # Beside its weights and its context, that leaves a fiftieth.
        host.change_gpu(number, taken_bytes=GPU_BYTES * 49 // 50 - MODEL_BYTES // 4 - 2**22)
    for _, pulled, _ in run_steps(nodes, trainers, servers):
        assert all(share == 0 and "[gpu-full]" in why for share, why in pulled)
    assert waits(host, daemon) == []
    assert [pid for _, _, pid in host.log("context") if int(pid) == daemon.pid] == []
    for server in servers:  # One launch reads it all, where the CPU would feed it 4 MiB at a time.
        assert len([pid for pid, *_ in host.log("launch") if int(pid) == server.process.pid]) == 10
