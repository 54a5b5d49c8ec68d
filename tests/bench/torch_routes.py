"""The reference workload from Python: through rdmad, through DCP and through Gloo.

The functions here run on four torch.distributed ranks. The first two train, and hold dimension-0
shards. The other two serve, and hold tensor-parallel ones. All of these are DTensors.
"""

import functools
import math
import shutil
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import rdmad

TRAINERS, SERVERS = [0, 1], [2, 3]
STEPS = 8
LAYER = {
    "input_layernorm": (1024,),
    "self_attn.q_proj": (2048, 1024),
    "self_attn.k_proj": (1024, 1024),
    "self_attn.v_proj": (1024, 1024),
    "self_attn.o_proj": (1024, 2048),
    "self_attn.q_norm": (128,),
    "self_attn.k_norm": (128,),
    "post_attention_layernorm": (1024,),
    "mlp.gate_proj": (3072, 1024),
    "mlp.up_proj": (3072, 1024),
    "mlp.down_proj": (1024, 3072),
}
QWEN3 = {
    "model.embed_tokens.weight": (151_936, 1024),
    "model.norm.weight": (1024,),
    **{f"model.layers.{i}.{k}.weight": shape for i in range(28) for k, shape in LAYER.items()},
}
MODEL_BYTES = 2 * sum(map(math.prod, QWEN3.values()))


def step_seconds(spans):
    """From the first push to the last install, given each rank's result of time_steps."""
    return [
        max(end for _, end in step) - min(start for start, _ in step)
        for step in zip(*spans, strict=True)
    ]


def served_dim(name):
    if len(QWEN3[name]) == 1:
        return None
    return 1 if "o_proj" in name or "down_proj" in name else 0


def sum_changes(name, step, one_in):
    """What each element has gained by then: 257 once in `one_in` steps, at a turn of its own."""
    if one_in == 1:
        return torch.tensor(step * 257, dtype=torch.int16)
    chance = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, *columns = (torch.randint(one_in, (size,), generator=chance) for size in QWEN3[name])
    turns = torch.arange(one_in)
    if columns:
        turns = (turns[:, None] + columns[0]) % one_in
    return ((step + turns) // one_in * 257).to(torch.int16)[rows]


class Rank:
    def __init__(self):
        meshes = [DeviceMesh("cpu", ranks) for ranks in (TRAINERS, SERVERS)]
        self.trains = dist.get_rank() in TRAINERS
        self.mesh = meshes[0 if self.trains else 1]
        self.index = dist.get_rank() % 2
        self.root_and_servers = dist.new_group([TRAINERS[0], *SERVERS])
        self.state = {name: self._allocate(name) for name in QWEN3}

    def share(self, name, whole):
        dim = 0 if self.trains else served_dim(name)
        return whole if dim is None else whole.chunk(2, dim)[self.index]

    def _allocate(self, name):
        dim = 0 if self.trains else served_dim(name)
        shape = self.share(name, torch.empty(QWEN3[name], device="meta")).shape
        placement = Replicate() if dim is None else Shard(dim)
        return DTensor.from_local(torch.zeros(shape, dtype=torch.bfloat16), self.mesh, [placement])

    def values(self, name, step, change_one_in):
        """A function of the place. Both bytes of an element change when it does."""
        rows, *columns = (torch.arange(size).to(torch.int16) for size in QWEN3[name])
        rows = rows * 31 + zlib.crc32(name.encode()) % 1000
        grids = [rows[:, None], columns[0]] if columns else [rows]
        grids.append(sum_changes(name, step, change_one_in))
        return sum(self.share(name, grid) for grid in torch.broadcast_tensors(*grids))

    def time_steps(self, route, tidy=None, change_one_in=1):
        """Returns when each step began and ended on this rank."""
        spans = []
        for step in range(1, STEPS + 1):
            bits = {name: t.to_local().view(torch.int16) for name, t in self.state.items()}
            for name in bits if self.trains else ():
                bits[name].copy_(self.values(name, step, change_one_in))
            dist.barrier()
            began = time.monotonic()
            route(step)
            spans.append((began, time.monotonic()))
            dist.barrier()
            if tidy:
                tidy(step)
            for name, got in bits.items():
                assert torch.equal(got, self.values(name, step, change_one_in))
        return spans


this_rank = functools.cache(Rank)


def through_rdmad(trainer_socket, server_socket):
    rank = this_rank()
    with rdmad.connect(trainer_socket if rank.trains else server_socket) as client:
        if rank.trains:
            options = {"rank": rank.index, "world_size": 2}
            return rank.time_steps(lambda v: client.push("m", rank.state, version=v, **options))
        return rank.time_steps(lambda v: client.pull("m", rank.state, version=v))


def through_dcp(folder):
    def route(step):
        options = {"checkpoint_id": Path(folder, str(step)), "process_group": rank.mesh.get_group()}
        if rank.trains:
            dcp.save(rank.state, **options)
        dist.barrier()
        if not rank.trains:
            dcp.load(rank.state, **options)

    def tidy(step):
        if dist.get_rank() == 0:
            shutil.rmtree(Path(folder, str(step)))

    rank = this_rank()
    return rank.time_steps(route, tidy)


def through_gloo():
    def route(_step):
        for name, tensor in rank.state.items():
            whole = buffers[QWEN3[name]]
            if rank.trains:
                parts = list(whole.chunk(2)) if rank.index == 0 else None
                dist.gather(tensor.to_local(), parts, TRAINERS[0], rank.mesh.get_group())
            if dist.get_rank() != TRAINERS[1]:
                dist.broadcast(whole, TRAINERS[0], rank.root_and_servers)
            if not rank.trains:
                tensor.to_local().copy_(rank.share(name, whole))

    rank = this_rank()
    buffers = {shape: torch.zeros(shape, dtype=torch.bfloat16) for shape in set(QWEN3.values())}
    return rank.time_steps(route)


def time_tiny_tensors(socket, count):
    """Returns the seconds of each call, on one rank alone, with tensors too small to matter.

    So they are all overhead: Python's, and also the C++ client's and the daemon's.
    """
    seconds = {}
    if dist.get_rank() != 0:
        return seconds
    plain = {f"model.layers.{i}.mlp.up_proj.weight": torch.zeros(4, 4) for i in range(count)}
    alone = DeviceMesh("cpu", [0], _init_backend=False)
    spread = {k: DTensor.from_local(t, alone, [Shard(0)]) for k, t in plain.items()}
    with rdmad.connect(socket) as client:
        for kind, tensors in {"tensors": plain, "DTensors": spread}.items():
            for _ in range(STEPS):
                for call in (client.push, client.pull):
                    fresh = {name: t.detach() for name, t in tensors.items()}  # As state_dict() is.
                    options = (
                        {"dtype": {"*.0.mlp.*": None, "*": "fp32"}} if call == client.push else {}
                    )
                    began = time.perf_counter()
                    call("m", fresh, **options)
                    elapsed = time.perf_counter() - began
                    seconds.setdefault(f"{call.__name__} of {kind}", []).append(elapsed)
    return seconds
