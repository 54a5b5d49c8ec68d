"""Snapshots, installs and memory on one node."""

import time

import numpy as np
import pytest

import rdmad
from tests.doubles.hosts import Gpu
from tests.gpu.device_array import DeviceArray, Memory
from tests.gpu.engine import MODEL, MODEL_BYTES, values
from tests.gpu.helpers import allocations, contexts, gpu_node, launches, sync
from tests.hardware.lab import codes
from tests.system.helpers import eventually, fails, run


@pytest.fixture
def node(lab):
    return gpu_node(lab, "solo")


def in_use(daemon):
    status = daemon.ctl("status")
    return status["memory"]["used_bytes"], sum(gpu["used_bytes"] for gpu in status["gpus"])


def test_a_resharding_sync_is_three_launches_and_stays_on_the_gpu(node, engine):
    trainers = [engine(node, rank, 2, dtype="float32") for rank in range(2)]
    server = engine(node, 1, 3, serving=True)
    for step in range(1, 7):
        assert [trainer.push(step, dtype=np.float16) for trainer in trainers] == ["", ""]
        report = server.pull(step)
    assert (list(report["bytes_by_transport"]), report["host_staging"]) == (["shm"], "")
    assert (report["gpu_bytes"], node.ctl("status")["memory"]["pool_bytes"]) == (report["bytes"], 0)
    pushes = launches(node.host, trainers[0].process)
    assert (len(pushes), pushes[::2]) == (2 * 6, [(len(MODEL), "hashing")] * 6)
    assert len(launches(node.host, server.process)) == 6
    assert launches(node.host, node.process) == []  # The replicas' checksums came with them.
    assert node.host.log("waited") == []
    imports = [pid for _, pid in node.host.log("import")]
    assert imports.count(str(trainers[0].process.pid)) == 3  # Once for each segment.


@pytest.mark.parametrize("devices", [{}, {"odd": None}], ids=["fused", "by_the_daemon"])
def test_replicas_that_differ_are_refused(node, engine, devices):
    trainers = [engine(node, rank, 2, devices=devices) for rank in range(2)]
    for trainer in trainers:
        trainer.push(1)
    trainers[0].commit()
    for rank, trainer in enumerate(trainers):
        trainer.fill(2 + rank, ["norm"])
        trainer.push(2, fill=False)
    with fails("'norm'", "different values"):
        trainers[0].commit()


@pytest.mark.parametrize("linked", [True, False])
def test_ranks_that_each_see_one_gpu(lab, engine, linked):
    node = gpu_node(lab, "solo", gpus=[Gpu(linked=linked), Gpu(linked=linked), Gpu()])
    trainer = engine(node, variables={"CUDA_VISIBLE_DEVICES": "1"})
    server = engine(node, 1, 2, serving=True, variables={"CUDA_VISIBLE_DEVICES": "0"})
    trainer.push(1)
    assert contexts(node) == {1}
    report = server.pull(1)
    assert (list(report["bytes_by_transport"]), report["gpu_bytes"]) == (["shm"], report["bytes"])
    assert contexts(node) == {0, 1}
    assert bool(launches(node.host, node.process)) == linked  # Otherwise the CPU packs.


@pytest.mark.parametrize("pins", [True, False])
@pytest.mark.parametrize(
    ("pushed", "served"),
    [
        ({"device": None}, {}),
        ({}, {"device": None}),
        ({"devices": {"odd": None, "down": None}}, {"devices": {"down": None}}),
        ({"devices": {"embed": None}}, {"devices": {"embed": None}}),
        ({"devices": {"embed": 1}}, {"devices": {"down": 1}}),
    ],
    ids=["from_host", "to_host", "mostly_gpu", "mostly_host", "two_gpus"],
)
def test_any_mix_of_host_and_gpus(lab, engine, pushed, served, pins):
    node = gpu_node(lab, "solo", gpus=[Gpu(pins=pins), Gpu(pins=pins)])
    report = sync(engine(node, **pushed), engine(node, 0, 2, serving=True, **served))
    assert ("on 2 GPUs" in report["host_staging"]) == (1 in served.get("devices", {}).values())


def test_a_client_with_no_gpu_reads_a_gpu_snapshot_without_cuda(node, engine):
    engine(node).push(1)
    with rdmad.connect(node.socket) as client:
        pulled = client.pull("policy", version=1, framework="numpy")
    assert all(np.array_equal(pulled[name], values(name, 1)) for name in MODEL)


def test_streamed_pushes(node, engine):
    trainer, server = engine(node), engine(node, serving=True)
    for step in (1, 2, 3):
        assert trainer.push(step, streamed=True) == ""
        assert server.pull(step)["gpu_bytes"] == MODEL_BYTES


def pull_into_one_memory(rank, step):
    def array():
        return DeviceArray(Memory(64, 0), lambda flat: flat[:64].view(np.int32)[::2])

    first, second, tied = array(), array(), array()
    first.set(1)
    second.set(step)
    rank.client.push("pair", {"a": first, "b": second}, version=step)
    rank.client.pull("pair", {"a": tied, "b": tied}, version=step)
    return tied.get().tolist()


def test_a_tied_destination_takes_only_equal_tensors(node, engine):  # WHOLE
    rank = engine(node)
    assert rank.call(pull_into_one_memory, 1) == [1] * 8
    with fails("same memory, but differ"):
        rank.call(pull_into_one_memory, 2)


def follow(rank):
    with rank.client.subscribe("policy", rank.state) as updates:
        return updates.wait().install().gpu_bytes


def test_a_subscription_stages_on_its_gpu(lab, engine):
    node = gpu_node(lab, "solo", gpus=[Gpu(), Gpu()])
    engine(node).push(1)
    server = engine(node, serving=True, device=1)
    assert (server.call(follow), server.holds(1)) == (MODEL_BYTES, True)


def test_field_case_38_an_engine_that_sleeps_or_reallocates(node, engine):  # WHOLE
    trainer, server = engine(node), engine(node, serving=True)
    sync(trainer, server, 1)
    server.each_memory("sleep")
    trainer.push(2)
    server.stage(2)
    with fails("'embed'", "is asleep, wake it first"):
        server.install()
    server.each_memory("wake")
    server.install()
    assert server.holds(2)

    trainer.push(3)
    server.stage(3)
    server.each_memory("sleep")
    server.allocate(serving=True)
    server.install()
    assert server.holds(3)

    trainer.each_memory("sleep")
    with fails("'embed'", "wake it first"):
        trainer.push(4, fill=False)


def test_an_install_on_another_gpu_is_refused(lab, engine):  # WHOLE
    node = gpu_node(lab, "solo", gpus=[Gpu(), Gpu()])
    engine(node).push(1)
    server = engine(node)
    server.stage(1)
    server.allocate(devices={"norm": 1})
    with fails("'norm'", "staged for another GPU"):
        server.install()
    assert server.holds(0)


@pytest.mark.parametrize(
    ("flags", "gpu", "variables", "phrases"),
    [
        (["--gpu-memory=4MiB"], {}, {}, ["4.00 MiB budget", "[gpu-full]"]),
        ([], {"memory_bytes": 100 * 2**20}, {}, ["10.0 MiB budget", "[gpu-full]"]),
        (
            [],
            {"taken_bytes": 78 * 2**30},
            {},
            ["is free, and the daemon leaves 2.50 GiB", "[gpu-full]"],
        ),
        ([], {"largest_allocation": 2**21}, {}, ["CUDA_ERROR_OUT_OF_MEMORY", "[gpu-full]"]),
        ([], {}, {"CUDA_VISIBLE_DEVICES": "1"}, ["not among the 1", "[gpu-unavailable]"]),
    ],
    ids=["flag", "a_tenth", "taken", "out_of_memory", "unseen"],
)
def test_what_a_gpu_cannot_take_goes_to_the_host(
    lab, engine, flags, gpu, variables, phrases
):  # LOUD
    node = gpu_node(lab, "solo", *flags, gpus=[Gpu(**gpu), Gpu()], variables=variables)
    trainer, server = engine(node), engine(node, serving=True)
    for step in (1, 2):
        why = trainer.push(step)
        server.pull(step)
    warnings = trainer.take_warnings()
    assert len(warnings) == ("[gpu-full]" not in why)  # A full GPU is no fault.
    texts = (why, *warnings, node.log.read_text())
    assert all(phrase in text for phrase in phrases for text in texts)
    assert in_use(node)[0] >= 2 * MODEL_BYTES
    eventually(lambda: bool(contexts(node)) == ("budget" in why))  # Only if some of it fits.


def test_a_gpu_with_no_room_for_a_context_is_used_once_it_has(node, engine):  # BOUNDED
    trainer, server = engine(node), engine(node)
    node.host.change_gpu(0, largest_allocation=2**21)
    sync(trainer, server, 1)
    node.host.change_gpu(0, largest_allocation=0)
    assert "cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY" in trainer.push(2)
    server.pull(2)  # An install allocates nothing.
    assert codes(node.ctl("doctor")["cuda"]["gpus"][0]) == {"gpu-full"}
    node.host.change_gpu(0, largest_allocation=2**40)
    assert trainer.push(3) == ""


def test_with_no_budget_the_daemon_leaves_cuda_alone(lab, engine):
    node = gpu_node(lab, "solo", "--gpu-memory=0")
    trainer = engine(node)
    sync(trainer, engine(node))
    assert trainer.take_warnings() == []
    assert (allocations(node.process), node.ctl("status")["gpus"]) == (set(), [])


def test_a_driver_that_hangs_in_the_daemon_holds_up_no_push(node, engine):  # BOUNDED
    trainer, server = engine(node), engine(node)
    node.host.change_gpu(0, hung=True)
    assert "CUDA did not answer" in trainer.push(1, timeout=2)
    node.host.change_gpu(0, hung=False)
    server.pull(1)
    assert trainer.push(2) == ""


def test_trim_and_rm_give_memory_back_though_clients_stay(node, engine):  # BOUNDED
    trainer, server = engine(node), engine(node)
    assert contexts(node) == set()
    for step in (1, 2, 3, 4):
        sync(trainer, server, step)
    eventually(lambda: node.ctl("status")["gpus"][0]["free_bytes"] > 0)
    before = allocations(node.process)
    assert node.ctl("trim")["gpu_bytes"] >= MODEL_BYTES
    (freed,) = before - allocations(node.process)
    eventually(lambda: freed not in allocations(trainer.process) | allocations(server.process))
    server.pull(4)

    node.ctl("rm", "policy")
    eventually(lambda: not allocations(node.process) and not contexts(node))
    eventually(lambda: not before & (allocations(trainer.process) | allocations(server.process)))
    sync(trainer, server, 5)


def test_an_idle_client_keeps_its_session_and_its_loans(node, engine):  # PINNED
    trainer, server = engine(node), engine(node)
    trainer.push(1)
    server.stage(1)
    time.sleep(2.5)  # It asks every second which segments are gone.
    assert len(node.ctl("status")["leases"]) == 1


def test_clients_let_go_when_the_daemon_dies(node, engine):  # BOUNDED
    trainer, server = engine(node), engine(node)
    trainer.push(1)
    server.stage(1)
    owned = allocations(node.process)
    node.kill()
    server.install()
    assert server.holds(1)
    eventually(lambda: not owned & (allocations(trainer.process) | allocations(server.process)))


def test_a_reader_that_is_killed_with_a_segment_mapped(node, engine):  # PINNED, ALONE
    trainer, doomed = engine(node), engine(node)
    trainer.push(1, keep=1)
    doomed.stage(1)
    trainer.push(2, keep=1)
    trainer.commit()
    assert in_use(node)[1] >= 2 * MODEL_BYTES
    doomed.kill()
    eventually(lambda: in_use(node)[1] < 2 * MODEL_BYTES and not node.ctl("status")["leases"])
    sync(trainer, engine(node), 3)


def test_a_host_segment_that_a_killed_writers_gpu_had_is_never_reused(lab, engine):  # PINNED
    node = gpu_node(lab, "solo", "--gpu-memory=0")
    doomed = engine(node)
    doomed.push(1, streamed=True)
    doomed.commit()
    doomed.send("push_and_hang", 2)
    assert doomed.process.stdout.readline() == b"lent\n"
    assert node.ctl("status")["memory"]["segments"] == 3  # The third is prepared for the next step.
    doomed.kill()
    eventually(lambda: node.ctl("status")["memory"]["segments"] == 2)


def test_the_segment_of_a_writer_that_is_killed_is_never_reused(node, engine):  # PINNED, ALONE
    doomed = engine(node)
    doomed.push(1, streamed=True)
    doomed.commit()
    before = allocations(node.process)
    doomed.send("push_and_hang", 2)
    assert doomed.process.stdout.readline() == b"lent\n"
    assert len((allocations(node.process) - before) & allocations(doomed.process)) == 1
    doomed.kill()
    eventually(lambda: allocations(node.process) == before)
    server = engine(node)
    server.pull(1, run="")
    sync(engine(node), server, 2)


def test_a_gpu_that_fails_in_an_install_says_so(node, engine):
    trainer, server = engine(node), engine(node)
    trainer.push(1)
    server.stage(1)
    node.host.change_gpu(0, failed=True)
    with fails("DataLossError", "may be partly written", "CUDA_ERROR_ECC_UNCORRECTABLE"):
        server.install()
    with fails("CUDA_ERROR_ECC_UNCORRECTABLE"):
        trainer.push(2, fill=False)
    assert [version["version"] for version in node.ctl("ls")["versions"]] == [1]


def test_doctor_on_no_gpu_and_on_an_old_one(lab):
    assert "libcuda.so.1 did not load" in lab.doctor(lab.host([]))[1]["cuda"]["no_driver"]
    host = lab.host([], gpus=[Gpu(), Gpu(generation=7)])
    new, old = lab.doctor(host)[1]["cuda"]["gpus"]
    assert (new["usable"], new["budget_bytes"], old["usable"]) == (True, 8 * 2**30, False)
    assert "on one of 7.0" in old["findings"][0]["message"]
    text = run("rdmactl", "doctor", "--socket=/nonexistent", **host.variables)[1]
    assert all(phrase in text for phrase in (new["uuid"], "CUDA 1", "[gpu-failed]"))
