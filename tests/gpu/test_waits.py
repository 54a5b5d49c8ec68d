"""How often the daemons wait for a GPU, since on a busy one each wait takes a time slice."""

import numpy as np
import pytest

import rdmad
from tests.doubles.hosts import Gpu
from tests.gpu.device_array import DeviceArray, Memory
from tests.gpu.helpers import gpu_node, gpu_pair, waits
from tests.hardware.lab import one_roce
from tests.system.helpers import eventually
from tools.cluster import BIN, finish, start

TENSORS, SHAPE = 32, (2048, 4096)
GIGABYTES = 2 * TENSORS * SHAPE[0] * SHAPE[1] / 1e9
# Whatever the size: the proof of GPUDirect, and a batch that is left over at each of a few stages.
MOST_WAITS = 8 * GIGABYTES + 8


def allocate(rank, serving, device):
    """A server wants every third tensor in two boxes of columns, which must be packed at first."""
    rank.memory, rank.state = Memory(round(GIGABYTES * 1e9), device), {}
    for index in range(TENSORS):
        width = SHAPE[1] // 2 if serving and index % 3 == 0 else SHAPE[1]
        rank.state[f"w{index}"] = [
            rdmad.Shard(
                DeviceArray(
                    rank.memory,
                    lambda flat, i=index, c=column, w=width: (
                        flat.view("u2").reshape(TENSORS, *SHAPE)[i, :, c : c + w]
                    ),
                ),
                SHAPE,
                (0, column),
            )
            for column in range(0, SHAPE[1], width)
        ]


def image(step, changed_one_in):
    words = np.resize(np.arange(65_521, dtype="u2"), TENSORS * SHAPE[0] * SHAPE[1])
    words[::changed_one_in] += step
    return words.view(np.uint8)


def push(rank, step, changed_one_in):
    rank.memory.write(image(step, changed_one_in))
    rank.client.push("policy", rank.state, version=step).wait_committed()


def pull(rank, step, changed_one_in):
    report = rank.client.pull("policy", rank.state, version=step)
    assert np.array_equal(rank.memory.read(), image(step, changed_one_in))
    assert report.gpu_bytes == report.bytes
    return report.wire_bytes / report.bytes


def count_waits(nodes, engine, changed_one_in=1, device=0):
    """Yields each daemon's waits in a first step and in a steady one, and the share that moved."""
    trainer, server = engine.start(nodes[0]), engine.start(nodes[-1])
    trainer.call(allocate, False, 0)
    server.call(allocate, True, device)
    for step in (1, 2):
        before = [len(waits(node.host, node.process)) for node in nodes]
        trainer.call(push, step, changed_one_in)
        moved = server.call(pull, step, changed_one_in)
        eventually(lambda: not nodes[0].ctl("status")["leases"])
        after = [waits(node.host, node.process) for node in nodes]
        assert all(set(kinds) == {"sleeping"} for kinds in after)
        yield [len(kinds) - count for kinds, count in zip(after, before, strict=True)], moved


@pytest.mark.parametrize("transport", ["verbs", pytest.param("tcp", marks=pytest.mark.long)])
def test_between_nodes(lab, engine, transport):
    nodes = gpu_pair(lab, one_roce, f"--transports={transport}", "--delta=never")
    assert all(max(counts) <= MOST_WAITS for counts, _ in count_waits(nodes, engine))


@pytest.mark.long
def test_with_deltas(lab, engine):
    nodes = gpu_pair(lab, one_roce, "--delta=always")
    *_, (counts, moved) = count_waits(nodes, engine, changed_one_in=50)
    assert max(counts) <= MOST_WAITS
    assert moved < 0.5


@pytest.mark.long
def test_between_two_gpus_of_one_node(lab, engine):
    node = gpu_node(lab, "solo", gpus=[Gpu(), Gpu()])
    assert all(count <= MOST_WAITS for (count,), _ in count_waits([node], engine, device=1))


@pytest.mark.parametrize("steps", [1, 3])
def test_of_8_gb_for_each_gpu_in_the_simulation(steps):
    if not (BIN / "scale_sim").exists():
        pytest.skip("a sanitizer's build has no scale_sim")
    step = finish(start("scale_sim", "dense", "turn=2400", f"steps={steps}"))
    most = 8 * step["model_bytes"] / 8 / 1e9
    assert 0 < step["holder_gpu_waits"] <= most
    assert 0 < step["reader_gpu_waits"] <= most
