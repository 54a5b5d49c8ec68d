"""Striping, and rails that fail and come back, on modelled hosts."""

import dataclasses

import pytest

from tests.doubles.hosts import Gid, infiniband, roce
from tests.hardware.lab import (
    big_model,
    by_name,
    codes,
    finding,
    isolated_rails,
    one_roce,
    p4d,
    rails,
    twins,
)
from tests.system.helpers import eventually, fails, unless_sanitized

SLOW_ENOUGH_TO_INTERRUPT = 10_000_000


def throttled(nics):
    return [dataclasses.replace(nic, bytes_per_second=SLOW_ENOUGH_TO_INTERRUPT) for nic in nics]


def route(reader):
    return reader.ctl("peers")["peers"][0]


def start_and_wait_for_bytes(lab, trainer, reader):
    lab.push(trainer, big_model())
    pull = lab.start_pull(reader)
    eventually(lambda: len(reader.host.bytes_read()) == 2)
    return pull


@unless_sanitized("makes the CPU slower than the faster rail")
def test_a_faster_rail_carries_more_though_both_are_rated_alike(lab):
    speeds = {"mlx5_0": 5_000_000, "mlx5_1": 50_000_000}
    nics = [dataclasses.replace(n, bytes_per_second=speeds[n.name]) for n in isolated_rails(2, 2)]
    trainer, reader = lab.node("trainer", isolated_rails(1, 2)), lab.node("reader", nics)
    first = lab.sync(trainer, reader, big_model()).route["rails"]
    second = lab.sync(trainer, reader, big_model()).route["rails"]
    slow, fast = (b["bytes"] - a["bytes"] for a, b in zip(first, second, strict=True))
    assert fast > 3 * slow
    assert first[0]["bytes_per_second"] < first[1]["bytes_per_second"]


@pytest.mark.parametrize(
    ("side", "fault", "code"),
    [
        (0, {"cut": True}, "no-response"),
        (1, {"up": False}, "port-down"),
        (1, {"corrupt": True}, "corrupt-data"),
    ],
    ids=["cable_cut", "port_down", "corruption"],
)
def test_a_rail_that_dies_hands_its_pieces_to_the_other_and_comes_back(
    lab, side, fault, code
):  # ALONE
    nodes = trainer, reader = lab.pair(lambda node: throttled(isolated_rails(node, 2)))
    pull = start_and_wait_for_bytes(lab, trainer, reader)
    nodes[side].host.change("mlx5_1", **fault)
    sync = lab.finish_pull(reader, pull, big_model())
    assert sync.transports == {"verbs"}
    assert (rails(sync.route), codes(sync.route)) == (twins("mlx5_0"), {code})
    assert reader.ctl("status")["bytes_received"] == pytest.approx(sync.report["bytes"], rel=1e-4)

    nodes[side].host.change("mlx5_1", **{name: not value for name, value in fault.items()})
    eventually(lambda: rails(route(reader)) == twins("mlx5_0", "mlx5_1"), seconds=60)
    assert route(reader)["findings"] == []


@pytest.mark.parametrize(
    ("nics", "transport"),
    [(lambda n: isolated_rails(n, 2), "verbs"), (p4d, "libfabric")],
    ids=["roce", "efa"],
)
def test_when_the_last_rail_dies_the_rest_goes_over_tcp(lab, nics, transport):  # LOUD
    trainer, reader = lab.pair(lambda node: throttled(nics(node)))
    pull = start_and_wait_for_bytes(lab, trainer, reader)
    eventually(lambda: reader.ctl("status")["bytes_received"])
    for nic in list(trainer.host.nics):
        trainer.host.change(nic, cut=True)
    sync = lab.finish_pull(reader, pull, big_model())
    assert sync.transports == {transport, "tcp"}
    assert f"Not {transport}" in sync.route["fallback_cause"]


def test_infiniband_rails_that_are_cabled_crosswise_are_found_by_trying(lab):
    def nics(node):
        return [infiniband(f"mlx5_{i}", f"switch {(i + node) % 2}") for i in range(2)]

    sync = lab.sync(*lab.pair(nics))
    assert rails(sync.route) == {("mlx5_0:1", "mlx5_1:1"), ("mlx5_1:1", "mlx5_0:1")}


@pytest.mark.parametrize(
    ("addresses", "code", "errno"),
    [
        (("10.0.0.1", "fd00::2"), "address-family-mismatch", 22),
        (("fd01::1", "fd02::2"), "no-route", 101),
    ],
)
def test_each_errno_of_the_move_to_rtr_has_its_own_finding(lab, addresses, code, errno):
    def nics(node):
        return [roce("mlx5_0", f"10.{node}.0.1", gids=[Gid(1, addresses[node - 1])])]

    sync = lab.sync(*lab.pair(nics))
    assert sync.transports == {"tcp"}
    assert f"errno {errno}" in finding(sync.route, code)["message"]


@pytest.mark.parametrize(
    ("flags", "used"),
    [
        (["--devices=mlx5_1, mlx5_2:1"], ["mlx5_1", "mlx5_2"]),
        (["--devices=mlx5_*", "--exclude-devices=mlx5_[01]"], ["mlx5_2"]),
    ],
)
def test_allow_and_deny_lists(lab, flags, used):
    trainer, reader = lab.pair(lambda node: isolated_rails(node, 3), *flags)
    sync = lab.sync(trainer, reader)
    assert (rails(sync.route), codes(sync.route)) == (twins(*used), {"device-excluded"})
    assert sorted({nic for (nic,) in reader.host.log("create_qp")}) == used


def test_a_pinned_nic_that_fails_does_not_bring_the_others_back(lab):
    trainer = lab.node("trainer", [*one_roce(1, cut=True), *isolated_rails(1, 2)[1:]])
    sync = lab.sync(trainer, lab.node("reader", isolated_rails(2, 2), "--devices=mlx5_0"))
    assert sync.transports == {"tcp"}
    assert "[no-response]" in sync.route["fallback_cause"]


def test_verbs_alone_means_rdma_or_an_error(lab):
    flags = ["--transports=verbs", "--require=none"]  # Or they would not be ready.
    trainer, reader = lab.pair(lambda node: one_roce(node, up=False), *flags)
    lab.push(trainer, big_model())
    with fails("no transport reaches it", "mlx5_0:1: the port is down", "[port-down]"):
        reader.ctl("pull", "policy", lab.cluster.folder / "out")


@pytest.mark.parametrize(
    "nic",
    [
        # The test transfer's target takes 3 s to register.
        roce("mlx5_0", "10.0.0.1", register_seconds_per_gib=98_000),
        # libfabric 1.17 takes over 3 s to make packets for its first answer.
        p4d(1, register_seconds_per_gib=100)[0],
    ],
    ids=["verbs", "libfabric"],
)
def test_a_nodes_own_slowness_is_not_taken_for_silence(lab, nic):  # LOUD
    node = lab.node("node", [nic], libfabric=1)
    [port] = [port for port in node.ctl("devices")["devices"] if port["rdma"]]
    assert port["usable"], port["findings"]


class TestLibfabric:
    def test_a_variable_that_would_abort_it_is_ignored(self, lab):
        trainer, reader = lab.pair(p4d, variables={"FI_EFA_MTU_SIZE": "8928"})
        assert lab.sync(trainer, reader).transports == {"libfabric"}
        port = reader.ctl("doctor")["devices"][0]
        assert "FI_EFA_MTU_SIZE" in finding(port, "libfabric-environment")["message"]

    def test_a_provider_that_aborts_takes_only_a_child_with_it(self, lab):  # ALONE
        pair = lab.pair(
            lambda n: p4d(n, native_read=False), variables={"FI_EFA_USE_DEVICE_RDMA": "1"}
        )
        sync = lab.sync(*pair)
        assert sync.transports == {"tcp"}
        message = finding(sync.route, "libfabric-aborted")["message"]
        assert "SIGABRT" in message
        assert "FI_EFA_USE_DEVICE_RDMA=1 was set" in message

    def test_a_dropped_self_test_leaves_the_verdict_to_a_peer(self, lab):  # LOUD
        trainer, reader = lab.pair(lambda node: p4d(node, loopback=False)[:1])
        before = by_name(reader.ctl("devices"))["rdmap16s27:1"]
        assert (before["usable"], codes(before)) == (False, {"unproved", "efa"})
        assert lab.sync(trainer, reader).transports == {"libfabric"}
        assert all(
            by_name(node.ctl("devices"))["rdmap16s27:1"]["usable"] for node in (trainer, reader)
        )

    def test_it_is_not_even_loaded_where_there_is_no_efa(self, lab):
        node = lab.node("node", one_roce(1))
        assert node.host.log("dlopen") == [["libibverbs.so.1"]]
        assert list(by_name(node.ctl("devices"))) == ["mlx5_0:1", "tcp"]
