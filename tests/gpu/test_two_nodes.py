"""GPU to GPU between daemons, on every rung and transport."""

import functools

import pytest

from tests.doubles.hosts import Gpu, iwarp, roce
from tests.gpu.engine import MODEL_BYTES
from tests.gpu.helpers import contexts, gpu_node, gpu_pair, launches, rungs, sync, total
from tests.hardware.lab import codes, finding, one_roce, p4d, p5
from tests.system.helpers import eventually, fails, run

OLD_DRIVER = Gpu(dma_buf=False)


def erdma(node):
    return [iwarp("erdma_0", f"10.0.0.{node}", dma_buf=False)]


def rail_for_each_switch(node):
    return [roce(f"mlx5_{i}", f"10.{i}.0.{node}", switch=i) for i in range(4)]


def reshard(nodes, engine, step=1):
    """Rows to columns, so that some pieces are read in place and some are packed."""
    return sync(engine(nodes[0]), engine(nodes[1], 1, 2, serving=True), step)


def direct_bytes(nodes):
    return total(nodes[0].host, "from_gpu"), total(nodes[1].host, "to_gpu")


@pytest.mark.parametrize(
    ("nics", "gpu", "facts", "transport", "rung"),
    [
        (one_roce, None, {}, "verbs", "dma-buf"),
        (functools.partial(one_roce, max_mr_size=3 * 2**20), None, {}, "verbs", "dma-buf"),
        (one_roce, OLD_DRIVER, {"peermem": True}, "verbs", "peermem"),
        (erdma, None, {"peermem": True}, "verbs", "peermem"),
        (p5, None, {}, "libfabric", "dma-buf"),
        (p4d, None, {"peermem": True, "libfabric": 1}, "libfabric", "peermem"),
    ],
    ids=["roce", "split_regions", "old_driver", "erdma", "efa", "old_libfabric"],
)
def test_gpudirect(lab, engine, nics, gpu, facts, transport, rung):
    nodes = gpu_pair(lab, nics, gpu=gpu, **facts)
    report = reshard(nodes, engine)
    assert (list(report["bytes_by_transport"]), report["host_staging"]) == ([transport], "")
    assert min(direct_bytes(nodes)) >= report["bytes"] >= MODEL_BYTES // 2
    assert report["gpu_bytes"] == report["bytes"]
    for node in nodes:
        paths = rungs(node).values()
        assert {path["rung"] for path in paths} == {rung}
        assert all(codes(path) == ({"peermem"} if rung == "peermem" else set()) for path in paths)


@pytest.mark.parametrize(
    ("nics", "gpu", "facts", "code", "phrases"),
    [
        (one_roce, OLD_DRIVER, {}, "unavailable", ["errno 14", "nvidia_peermem is not loaded"]),
        (erdma, None, {}, "unavailable", ["ibv_reg_dmabuf_mr", "errno 95"]),
        (one_roce, Gpu(behind_acs=True), {"peermem": True}, "broken", ["works in host memory"]),
        (p5, Gpu(behind_acs=True), {}, "broken", ["works in host memory"]),
        (p5, None, {"libfabric_cuda": False}, "unavailable", ["no FI_HMEM"]),
        (p4d, OLD_DRIVER, {}, "unavailable", ["FI_OPT_FI_HMEM_P2P"]),
    ],
    ids=["field_case_20", "erdma", "field_case_21", "efa_acs", "no_hmem", "no_p2p"],
)
def test_rdma_through_pinned_host_memory(lab, engine, nics, gpu, facts, code, phrases):  # LOUD
    nodes = gpu_pair(lab, nics, gpu=gpu, **facts)
    server = engine(nodes[1], 1, 2, serving=True)
    report = sync(engine(nodes[0]), server)
    assert set(report["bytes_by_transport"]) < {"verbs", "libfabric"}
    assert direct_bytes(nodes) == (0, 0)
    (warning,) = server.take_warnings()
    path = next(iter(rungs(nodes[1]).values()))
    seen = finding(path, f"gpudirect-{code}")
    assert (path["rung"], f"[gpudirect-{code}]" in warning) == ("host", True)
    assert all(p in seen["message"] and p in report["host_staging"] for p in phrases)
    assert ("ACS" in seen["fix"]) == (code == "broken")
    large = {kind for size, kind in nodes[1].host.log("memcpy") if 2**20 < int(size) < 2**21}
    assert large == {"direct"}  # The pool is pinned.


def test_only_the_holder_lacks_gpudirect_until_it_is_mended(lab, engine):
    holder = gpu_node(lab, "trainer", nics=one_roce(1), gpus=[Gpu(behind_acs=True)])
    reader = gpu_node(lab, "reader", nics=one_roce(2))
    trainer, server = engine(holder), engine(reader)
    assert sync(trainer, server, 1)["host_staging"].startswith(
        "on node 'trainer': mlx5_0:1 and GPU-"
    )
    assert direct_bytes([holder, reader])[0] == 0 < direct_bytes([holder, reader])[1]
    holder.host.change_gpu(0, behind_acs=False)
    assert rungs(holder)["mlx5_0:1"]["rung"] == "dma-buf"
    assert sync(trainer, server, 2)["host_staging"] == ""


def test_a_segment_that_is_too_large_to_register(lab, engine):
    nodes = gpu_pair(lab, one_roce, gpu=Gpu(window_bytes=2**22))
    report = reshard(nodes, engine)
    assert list(report["bytes_by_transport"]) == ["verbs"]
    assert "errno 12" in report["host_staging"]
    assert nodes[0].log.read_text().count("[gpudirect-unavailable]") == 1


def test_a_rung_that_damages_weights_is_given_up(lab, engine):  # CHECKED
    nodes = gpu_pair(lab, one_roce, "--transports=verbs", gpu=Gpu(corrupt=True))
    assert "[gpudirect-corrupt]" in reshard(nodes, engine)["host_staging"]
    assert nodes[1].ctl("status")["checksum_failures"] > 0
    assert rungs(nodes[1])["mlx5_0:1"]["rung"] == "host"


def test_field_case_24_expandable_segments_are_never_registered(lab, engine):
    """Each tensor spans several mappings, and the doubles refuse to export or register that."""
    nodes = gpu_pair(lab, one_roce)
    trainer, server = engine(nodes[0]), engine(nodes[1], serving=True)
    for step in (1, 2):
        assert sync(trainer, server, step)["host_staging"] == ""
        for rank in (trainer, server):
            rank.each_memory("sleep")
            rank.each_memory("wake")


def test_a_gpu_whose_nic_fails_uses_the_next_by_way_of_the_host(lab, engine):
    nodes = lab.pair(rail_for_each_switch, gpus=[Gpu(switch=0), Gpu(switch=3)])
    host = nodes[1].host
    trainer, server = engine(nodes[0], device=1), engine(nodes[1], device=1)
    assert sync(trainer, server, 1)["host_staging"] == ""
    assert set(host.bytes_read()) == {"mlx5_3"}
    assert [(path["distance"], path["rung"]) for path in rungs(nodes[1], 1).values()] == [
        ("other socket", "host"),
        ("other socket", "host"),
        ("same socket", "host"),
        ("same PCIe switch", "dma-buf"),
    ]
    eventually(lambda: contexts(nodes[1]) == {1})  # doctor's is gone again.

    nodes[0].host.change("mlx5_3", cut=True)
    report = sync(trainer, server, 2)
    assert list(report["bytes_by_transport"]) == ["verbs"]
    assert report["host_staging"].endswith("[gpu-far]")
    assert set(host.bytes_read()) == {"mlx5_2", "mlx5_3"}
    assert set(host.bytes_read("to_gpu")) == {"mlx5_3"}


@pytest.mark.parametrize(("nic", "note"), [("mlx5_1", ""), ("mlx5_2", "[gpu-far]")])
def test_field_case_25_any_gpu_works_with_any_pinned_nic(lab, engine, nic, note):
    nodes = gpu_pair(lab, rail_for_each_switch, f"--devices={nic}")
    report = reshard(nodes, engine)
    assert (list(report["bytes_by_transport"]), set(nodes[1].host.bytes_read())) == (
        ["verbs"],
        {nic},
    )
    assert report["host_staging"].rpartition(" ")[2] == note
    assert "RUNG" in run("rdmactl", "doctor", "--socket", nodes[1].socket)[1]


@pytest.mark.parametrize("pins", [True, False])
@pytest.mark.parametrize("transport", ["tcp", "disk"])
def test_without_rdma(lab, cluster, engine, transport, pins):
    flags = [f"--transports={transport}", "--store", cluster.folder / "store"]
    nodes = gpu_pair(lab, lambda _: [], *flags, gpu=Gpu(pins=pins))
    report = reshard(nodes, engine)
    assert (list(report["bytes_by_transport"]), report["host_staging"]) == ([transport], "")
    assert report["gpu_bytes"] == report["bytes"]


def test_readers_on_two_gpus_and_the_host_share_one_fetch(lab, engine):
    nodes = lab.pair(one_roce, gpus=[Gpu(), Gpu()])
    servers = [engine(nodes[1], device=device) for device in (0, 1)]
    for server in servers:
        server.send("pull", 1)
    engine(nodes[0]).push(1)
    reports = [server.answer() for server in servers] + [engine(nodes[1], device=None).pull(1)]
    assert [[route["transport"] for route in r["routes"]] for r in reports] == [["verbs"]] * 3
    assert MODEL_BYTES <= nodes[1].ctl("status")["bytes_received"] < MODEL_BYTES + 100


def test_readers_whose_gpus_are_full_share_one_copy_on_the_host(lab, engine):
    holder = gpu_node(lab, "trainer", nics=one_roce(1))
    flags = ["--gpu-memory=2MiB", "--host-memory=16MiB"]
    reader = gpu_node(lab, "reader", *flags, nics=one_roce(2), gpus=[Gpu(), Gpu()])
    servers = [engine(reader, device=device) for device in (0, 1)]
    reader.host.change_gpu(0, hung=True)  # So that neither knows yet where its copy will be.
    trainer = engine(holder)
    trainer.push(1)
    for server in servers:
        server.send("pull", 1, timeout=20)
    eventually(lambda: len(reader.ctl("status")["leases"]) == 2)
    reader.host.change_gpu(0, hung=False)
    assert all("[gpu-full]" in server.answer()["host_staging"] for server in servers)


def test_an_old_copy_makes_way_and_a_held_one_does_not(lab, engine):  # PINNED
    holder = gpu_node(lab, "trainer", nics=one_roce(1))
    reader = gpu_node(lab, "reader", "--gpu-memory=16MiB", nics=one_roce(2))
    trainer, server, holding = engine(holder), engine(reader), engine(reader)
    assert [sync(trainer, server, step)["host_staging"] for step in (1, 2, 3)] == [""] * 3
    holding.stage(3)
    assert "[gpu-full]" in sync(trainer, server, 4)["host_staging"]
    holding.install()
    assert holding.holds(3)


def test_in_a_steady_step_the_holder_launches_nothing(lab, engine):
    nodes = gpu_pair(lab, one_roce)
    trainer, server = engine(nodes[0]), engine(nodes[1], 1, 3, serving=True)
    sync(trainer, server, 1)
    before = launches(nodes[0].host, nodes[0].process)
    sync(trainer, server, 2)
    assert launches(nodes[0].host, nodes[0].process) == before != []


@pytest.mark.parametrize("side", [0, 1], ids=["holder", "reader"])
def test_a_failed_gpu_fails_its_pull_and_no_rail(lab, engine, side):  # ALONE, WHOLE
    nodes = gpu_pair(lab, one_roce)
    trainer, server = engine(nodes[0]), engine(nodes[1])
    sync(
        trainer, engine(nodes[1], 1, 3, serving=True), 1
    )  # So the holder must pack for the server.
    server.fill(1)
    trainer.push(2)
    nodes[side].host.change_gpu(0, failed=True)
    with fails("CUDA_ERROR_ECC_UNCORRECTABLE", "[gpu-failed]"):
        server.pull(2)
    trainer.kill()
    on_host = [engine(node, device=None) for node in nodes]
    assert list(sync(*on_host, 3)["bytes_by_transport"]) == ["verbs"]
    nodes[side].host.change_gpu(0, failed=False)
    assert server.holds(1)
