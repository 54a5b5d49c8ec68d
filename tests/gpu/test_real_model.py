"""A real model's shapes from FSDP to tensor parallelism, with default settings."""

import pytest

from tests.doubles.hosts import BUSY_TURN, Gpu
from tests.gpu.helpers import total, waits
from tests.gpu.real_model import GPU_BYTES, MODEL_BYTES, each, pull, push, start_job
from tests.hardware.lab import one_roce
from tests.system.helpers import eventually

STEPS = range(1, 11)


@pytest.fixture
def job(lab, engine):
    def start(size):
        gpus = [Gpu(memory_bytes=GPU_BYTES, turn_seconds=BUSY_TURN)] * size
        nodes = lab.pair(one_roce, gpus=gpus)
        return nodes, *start_job(engine, nodes, size)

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


@pytest.mark.long
def test_with_4_and_4_the_part_that_fits_is(job):
    fits = GPU_BYTES / 10 / (MODEL_BYTES / 4)
    nodes, trainers, servers = job(4)
    for step, (pushed, pulled, from_gpus) in enumerate(run_steps(nodes, trainers, servers)):
        # The seam lies between two pieces, each of which is an eighth of this small budget.
        assert all(7 / 8 * fits <= share <= fits for share in pushed)
        # Until the snapshot is cut for its readers, a piece is packed from half of that budget.
        assert from_gpus >= (7 / 8 if step else 1 / 3) * fits * MODEL_BYTES
        assert all(share >= 7 / 8 * fits and "[gpu-full]" in why for share, why in pulled)


@pytest.mark.long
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
