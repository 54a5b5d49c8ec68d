"""What differs among users' drivers and GPUs, and pinned memory as a main path."""

import re
from pathlib import Path

import pytest

from tests.doubles.hosts import Gpu, roce
from tests.gpu.engine import MODEL_BYTES
from tests.gpu.helpers import contexts, gpu_node, gpu_pair, launches, sync, total
from tests.hardware.lab import codes, one_roce
from tests.system.helpers import eventually, fails, run

RELEASE_535 = 12020


def test_release_535_is_enough_and_an_older_driver_is_named(lab, engine):
    node = gpu_node(lab, "solo", gpus=[Gpu(driver=RELEASE_535)])
    assert sync(engine(node), engine(node))["gpu_bytes"] == MODEL_BYTES
    node.host.change_gpu(0, driver=11080)
    words = ("driver is for CUDA 11.8", "release 535 or later")
    with fails(*words):
        engine(node).push(2)
    assert all(word in lab.doctor(node.host)[1]["cuda"]["no_driver"] for word in words)


def segment_mappings(process):
    """The lines of each host segment that a process maps, from the one with its permissions."""
    text = Path(f"/proc/{process.pid}/smaps").read_text()
    return re.findall(r"^\S+ (\S{4}) .*memfd:rdmad-segment.*\n((?:[A-Z].*\n)+)", text, re.MULTILINE)


@pytest.mark.parametrize("pins_read_only", [True, False])
def test_an_install_from_the_host_is_one_launch(lab, engine, pins_read_only):  # FROZEN
    node = gpu_node(lab, "solo", "--gpu-memory=0", gpus=[Gpu(pins_read_only=pins_read_only)])
    server = engine(node)
    assert sync(engine(node), server)["host_staging"] == ""
    assert len(launches(node.host, server.process)) == 1
    assert [permissions for permissions, _ in segment_mappings(server.process)] == ["r--s"]
    assert lab.doctor(node.host)[1]["cuda"]["gpus"][0]["pins_read_only"] == pins_read_only
    text = run("rdmactl", "doctor", "--socket=/nonexistent", **node.host.variables)[1]
    assert ("read-only" in text) == (not pins_read_only)


def test_memory_that_cannot_be_pinned_is_reported(lab, engine):  # LOUD
    node = gpu_node(lab, "solo", "--gpu-memory=0", gpus=[Gpu(pins=False)])
    ranks = [engine(node), engine(node)]
    assert "[gpu-unpinned]" in sync(*ranks)["host_staging"]
    assert ["[gpu-unpinned]" in why for rank in ranks for why in rank.take_warnings()] == [True] * 2


def test_a_loop_pins_its_next_segment_before_it_needs_it(lab, engine):
    node = gpu_node(lab, "solo", "--gpu-memory=0")
    ranks = [engine(node), engine(node)]

    def pinned_by_caller(rank):
        return [
            pid == thread for pid, thread, _ in node.host.log("pin") if int(pid) == rank.process.pid
        ]

    for step in (1, 2):
        sync(*ranks, step)
    eventually(lambda: all(len(pinned_by_caller(rank)) == 3 for rank in ranks))
    for step in (3, 4, 5):
        sync(*ranks, step)
    assert [sorted(pinned_by_caller(rank)) for rank in ranks] == [[False, True, True]] * 2


def test_host_memory_for_a_gpu_is_on_its_numa_node(lab, engine):
    node = gpu_node(lab, "solo", "--gpu-memory=0", gpus=[Gpu(switch=0)])
    policies = Path(f"/proc/{node.process.pid}/numa_maps")
    if not policies.exists():
        pytest.skip("this kernel has no NUMA")
    engine(node, device=None).push(1, run="host")
    assert "prefer:0" not in policies.read_text()
    engine(node).push(1, run="gpu")
    assert "prefer:0" in policies.read_text()


def test_host_memory_for_a_gpu_has_huge_pages(lab, engine):
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = tuple(
        map(int, re.findall(r"\d+", Path("/proc/sys/kernel/osrelease").read_text())[:2])
    )
    if release < (6, 1) or not setting.exists() or "[deny]" in setting.read_text():
        pytest.skip("this kernel gives shared memory no huge pages on request")
    node = gpu_node(lab, "solo", "--gpu-memory=0")
    engine(node).push(1)
    facts = "".join(lines for _, lines in segment_mappings(node.process))
    assert (
        max(map(int, re.findall(r"ShmemPmdMapped: +(\d+) kB", facts))) * 1024 > MODEL_BYTES - 2**21
    )


@pytest.mark.parametrize("far", [False, True], ids=["one_node", "two_nodes"])
def test_a_client_that_cannot_map_gpu_memory_goes_through_the_host(lab, engine, far):  # LOUD
    nodes = gpu_pair(lab, one_roce) if far else [gpu_node(lab, "solo")]
    trainer, server = engine(nodes[0]), engine(nodes[-1], 1, 2, serving=True)
    assert trainer.push(1) == ""
    for node in nodes:
        node.host.change_gpu(0, imports=False)
    report = server.pull(1)
    assert ("[gpu-unshared]" in report["host_staging"], report["gpu_bytes"]) == (True, 0)
    assert "[gpu-unshared]" in trainer.push(2)
    server.pull(2)
    assert len(trainer.take_warnings()) == len(server.take_warnings()) == 1


def test_an_exclusive_gpu_is_left_to_its_job(lab, engine):  # LOUD
    node = gpu_node(lab, "solo", gpus=[Gpu(exclusive=True)])
    assert codes(node.ctl("doctor")["cuda"]["gpus"][0]) == {"gpu-exclusive"}
    assert "[gpu-exclusive]" in engine(node).push(1)
    assert contexts(node) == set()


def test_a_mig_instance_is_named_as_nvidia_smi_names_it(lab, engine):
    node = gpu_node(lab, "solo", gpus=[Gpu(mig=True)])
    trainer = engine(node)
    assert trainer.push(1) == ""
    assert [gpu["uuid"][:4] for gpu in node.ctl("status")["gpus"]] == ["MIG-"]


@pytest.mark.parametrize("orders", [True, False])
def test_only_a_gpu_that_needs_it_is_flushed(lab, engine, orders):
    nodes = gpu_pair(lab, one_roce, gpu=Gpu(orders_rdma_writes=orders))
    sync(engine(nodes[0]), engine(nodes[1]))
    assert total(nodes[1].host, "to_gpu") >= MODEL_BYTES
    assert bool(nodes[1].host.log("flush")) == (not orders)


def test_an_extent_takes_its_room_in_bar1_once_for_all_ports(lab, engine):
    def four_ports(node):
        return [roce(f"mlx5_{i}", f"10.{i}.0.{node}") for i in range(4)]

    nodes = gpu_pair(lab, four_ports, gpu=Gpu(window_bytes=2 * MODEL_BYTES))
    assert sync(engine(nodes[0]), engine(nodes[1]))["host_staging"] == ""
    for node in nodes:
        assert len([size for (size,) in node.host.log("dma-buf") if int(size) > 2**21]) == 1
        assert len([nic for nic, size in node.host.log("register") if int(size) > MODEL_BYTES]) == 4


def test_the_daemon_leaves_a_gpu_with_its_last_client(lab, engine):  # BOUNDED
    nodes = gpu_pair(lab, one_roce)
    ranks = [engine(nodes[0]), engine(nodes[1], 1, 2, serving=True)]
    sync(*ranks)
    assert [contexts(node) for node in nodes] == [{0}, {0}]
    for rank in ranks:
        rank.kill()
    eventually(lambda: [contexts(node) for node in nodes] == [set(), set()])
    engine(nodes[1], device=None).pull(1, run="")
