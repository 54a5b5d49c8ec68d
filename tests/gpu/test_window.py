"""Wants without memory, and reading them as CUDA tensors through a window."""

import ctypes

import numpy as np
import pytest

import rdmad
from rdmad import _frameworks
from tests.doubles.hosts import Gpu
from tests.gpu.device_array import Memory, download, new_stream, queue_copy
from tests.gpu.engine import MODEL, MODEL_BYTES, values
from tests.gpu.helpers import allocations, gpu_node, gpu_pair
from tests.hardware.lab import one_roce
from tests.system.helpers import eventually, fails

ROWS = 100
WINDOW_BYTES = 3 * 2**20


class Exported:
    """In place of a torch tensor, since torch does not run on the double."""

    def __init__(self, _name, _dtype, shape, capsule):
        self.shape, self.capsule = shape, capsule
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        self.address = ctypes.c_uint64.from_address(tensor).value
        assert list((ctypes.c_int * 2).from_address(tensor + 8)) == [2, 0]  # CUDA's first device.

    def get(self):
        return download(self.address, np.empty(self.shape, np.float16))


def make_wants(rank):
    """`embed` in boxes of rows, and half of the columns of `down`."""
    _frameworks.adopt_tensor, _frameworks.check_for_torch = Exported, lambda *_: None
    boxes = [("embed", (ROWS, 1024), (row, 0)) for row in range(0, 3000, ROWS)]
    boxes += [("down", (1024, 1152), (0, 1152)), ("odd", (7, 3), (0, 0)), ("norm", (0,), (0,))]
    wants = {}
    for name, shape, offset in boxes:
        wants.setdefault(name, []).append(rdmad.Want(np.float16, shape, MODEL[name], offset))
    rank.boxes, rank.wants = boxes, rdmad.Wants(wants, device="cuda:0")


def check(rank, pairs, step):
    """Returns where each tensor lay."""
    addresses = []
    for (name, tensor), (wanted, shape, offset) in zip(pairs, rank.boxes, strict=True):
        box = tuple(slice(o, o + n) for o, n in zip(offset, shape, strict=True))
        assert name == wanted
        assert np.array_equal(tensor.get(), values(name, step)[box])
        addresses.append(tensor.address)
    return addresses


def read(rank, step, keep=False):
    with rank.client.stage("policy", rank.wants, version=step) as staged:
        pairs = staged.read(WINDOW_BYTES)
        addresses = check(rank, list(pairs) if keep else pairs, step)
        return staged.wait().gpu_bytes / staged.wait().bytes, len(set(addresses))


@pytest.mark.parametrize("budget", ["1GiB", "4MiB", "0"])
@pytest.mark.parametrize("far", [False, True], ids=["one_node", "two_nodes"])
def test_from_the_gpu_or_from_pinned_memory(lab, engine, budget, far):
    flag = f"--gpu-memory={budget}"
    nodes = gpu_pair(lab, one_roce, flag) if far else [gpu_node(lab, "solo", flag)]
    trainer, server = engine(nodes[0]), engine.start(nodes[-1])
    server.call(make_wants)
    for step in (1, 2):
        trainer.push(step)
        on_gpu, places = server.call(read, step)
        assert on_gpu == {"1GiB": 1, "0": 0}.get(budget, on_gpu)
        assert places <= 3 * (2**20 // (ROWS * 2048)) + 3  # Three slots, used again and again.
        eventually(lambda s=step: trainer.call(served) == [s])
    assert server.take_warnings() == []


def test_tensors_that_a_loader_keeps_stay_right(lab, engine):  # CURRENT
    node = gpu_node(lab, "solo")
    trainer, server = engine(node), engine.start(node)
    server.call(make_wants)
    trainer.push(1)
    server.call(read, 1)
    held = allocations(server.process)
    assert server.call(read, 1, True)[1] >= 32
    assert allocations(server.process) == held


def load_on_a_stream_of_its_own(rank):
    parameter, stream, size = Memory(3000 * 2048, 0), new_stream(), ROWS * 2048
    with rank.client.stage("policy", rank.wants) as staged:
        for index, (name, tensor) in enumerate(staged.read(WINDOW_BYTES)):
            if name == "embed":
                queue_copy(parameter.start + index * size, tensor.address, size, stream)
    return parameter.read()[: 3000 * 2048].tobytes() == values("embed", 1).tobytes()


def test_a_slot_is_not_refilled_while_any_stream_may_read_it(lab, engine):  # CURRENT
    node = gpu_node(lab, "solo")
    trainer, server = engine(node), engine.start(node)
    server.call(make_wants)
    trainer.push(1)
    assert server.call(load_on_a_stream_of_its_own)


def served(rank):
    return [reader.version for reader in rank.client.readers("policy")]


def stop_half_way(rank, step):
    with rank.client.stage("policy", rank.wants, version=step) as staged:
        next(staged.read(WINDOW_BYTES))
    return served(rank)


def test_a_read_that_is_not_finished_is_no_install(lab, engine):  # CURRENT
    node = gpu_node(lab, "solo")
    trainer, server = engine(node), engine.start(node)
    server.call(make_wants)
    trainer.push(1)
    assert 1 not in server.call(stop_half_way, 1)
    eventually(lambda: not node.ctl("status")["leases"])


def test_with_no_room_for_the_window_nothing_is_given(lab, engine):  # WHOLE
    node = gpu_node(lab, "solo")
    trainer, server = engine(node), engine.start(node)
    server.call(make_wants)
    trainer.push(1)
    node.host.change_gpu(0, largest_allocation=2**21)
    with fails("ResourceExhaustedError", "for a window", "several boxes"):
        server.call(stop_half_way, 1)


def follow(rank, step):
    with rank.client.subscribe("policy", rank.wants) as updates:
        check(rank, updates.wait().read(), step)


def install_later(rank, step):
    wants = {name: rdmad.Want("F16", shape) for name, shape in MODEL.items()}
    with rank.client.stage("policy", rdmad.Wants(wants, device=0), version=step) as staged:
        with pytest.raises(rdmad.InvalidArgumentError, match="no memory to install into"):
            staged.install()
        return staged.install(rank.state).gpu_bytes


def test_wants_can_be_followed_or_installed_into_memory_that_comes_later(lab, engine):
    node = gpu_node(lab, "solo", gpus=[Gpu()])
    trainer, server = engine(node), engine(node)
    server.call(make_wants)
    trainer.push(1)
    server.call(follow, 1)
    assert server.call(install_later, 1) == MODEL_BYTES
    assert server.holds(1)
