"""Ranks that push Qwen3-32B from FSDP and pull it for tensor parallelism, on GPUs of 80 GB.

Each dimension of a matrix is a sixteenth of the real one, and so are half of the layers kept. The
model and the GPUs are thus both 512 times smaller. Pieces and the GPU's pages are not.
"""

import math
import zlib

import numpy as np

import rdmad
from tests.gpu.device_array import DeviceArray, Memory

GPU_BYTES = 80 * 2**30 // 512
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


def size_of(model):
    return 2 * sum(math.prod(shape) for shape, _ in model.values())


MODEL_BYTES = size_of(MODEL)


def allocate(rank, number, size, serving, model):
    """All in one range of GPU memory. `rank.first` is its bytes at step 0."""
    rank.ranks, boxes = {"rank": number, "world_size": size}, {}
    for name, (whole, cut) in model.items():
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

        rank.state[name] = rdmad.Shard(DeviceArray(rank.memory, arrange), model[name][0], offset)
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


def start_job(engine, nodes, size, model=MODEL):
    """Returns the trainer's ranks, on the first node, and the server's, on the second."""
    sides = [
        [engine.start(node, CUDA_VISIBLE_DEVICES=str(number)) for number in range(size)]
        for node in nodes
    ]
    for serving, ranks in enumerate(sides):
        for number, rank in enumerate(ranks):
            rank.send("call", allocate, number, size, bool(serving), model)
    for rank in sides[0] + sides[1]:
        rank.answer()
    return sides
