"""Deltas when the base, the new version or both are on a GPU."""

import numpy as np
import pytest

from tests.gpu.engine import values
from tests.gpu.helpers import gpu_pair
from tests.hardware.lab import one_roce


def nudged(rank, name, step):
    bits = values(name, 0).view(np.uint16)
    bits.reshape(-1)[::50] ^= step
    return bits.view(np.float16)[rank.slices[name]]


def push(rank, step):
    for name, shard in rank.state.items():
        shard.tensor.set(nudged(rank, name, step))
    rank.client.push("policy", rank.state, version=step).wait_committed()


def pull(rank, step):
    report = rank.client.pull("policy", rank.state, version=step)
    for name, shard in rank.state.items():
        assert np.array_equal(shard.tensor.get(), nudged(rank, name, step))
    return report.wire_bytes / report.bytes


@pytest.mark.parametrize(
    ("transport", "source", "target"),
    [("verbs", 0, 0), ("tcp", 0, 0), ("verbs", None, 0), ("verbs", 0, None)],
)
def test_only_the_changed_elements_move(lab, engine, transport, source, target):
    nodes = gpu_pair(lab, one_roce, "--delta=always", f"--transports={transport}")
    trainer = engine(nodes[0], device=source)
    server = engine(nodes[1], 1, 2, serving=True, device=target)
    moved = []
    for step in (1, 2, 3):
        trainer.call(push, step)
        moved.append(server.call(pull, step))
    assert moved == pytest.approx([1, 0.02, 0.02], rel=0.1)
    assert nodes[1].ctl("status")["checksum_failures"] == 0


def hold(rank, step):
    """A copy that a reader holds is not written back, so it is only on the GPU."""
    rank.staged = rank.client.stage("policy", rank.state, version=step)
    rank.staged.wait()


def let_go(rank):
    rank.staged.close()


def test_a_base_on_a_failed_gpu_is_done_without(lab, engine):  # ALONE
    nodes = gpu_pair(lab, one_roce, "--delta=always")
    trainer, doomed = engine(nodes[0]), engine(nodes[1])
    trainer.call(push, 1)
    doomed.call(hold, 1)
    nodes[1].host.change_gpu(0, failed=True)
    doomed.call(let_go)
    trainer.call(push, 2)
    assert engine(nodes[1], device=None).call(pull, 2) >= 1
