"""Hosts on which other RDMA stacks have failed in the field, modelled.

Every sync compares the weights, and any breach of a double's rules fails the test.
"""

import dataclasses
import subprocess

import pytest

from tests.doubles.hosts import Gid, infiniband, iwarp, roce
from tests.hardware.lab import (
    big_model,
    by_name,
    codes,
    finding,
    isolated_rails,
    one_roce,
    p4d,
    p5,
    rails,
    ten_ports,
    twins,
)
from tests.system.helpers import eventually
from tools.cluster import BIN


def device(daemon, name):
    return by_name(daemon.ctl("doctor"))[name]


@pytest.mark.parametrize("nics", [p4d, p5], ids=["case_1_p4de", "case_2_p5"])
class TestEfa:
    def test_it_goes_through_libfabric_on_every_device(self, lab, nics):
        trainer, reader = lab.pair(nics)
        sync = lab.sync(trainer, reader, big_model())
        assert sync.transports == {"libfabric"}
        assert sync.route["fallback_cause"] == ""
        assert reader.host.bytes_read().keys() == reader.host.nics.keys()
        first = device(reader, f"{nics(1)[0].name}:1")
        assert (first["usable"], first["transport"], codes(first)) == (True, "libfabric", {"efa"})
        assert trainer.host.log("create_qp") == reader.host.log("create_qp") == []

    @pytest.mark.parametrize(
        ("facts", "flags", "code"),
        [
            ({"without": ["libfabric.so.1"]}, [], "libfabric-missing"),
            ({"variables": {"FI_PROVIDER": "^efa"}}, [], "libfabric-provider-missing"),
            ({}, ["--transports=verbs,tcp"], "no-rc-queue-pairs"),
        ],
    )
    def test_without_libfabric_it_takes_tcp_and_says_why(self, lab, nics, facts, flags, code):
        trainer, reader = lab.pair(nics, *flags, **facts)
        sync = lab.sync(trainer, reader)
        assert sync.transports == {"tcp"}
        assert codes(sync.route) == {code}
        assert f"[{code}]" in sync.report["routes"][0]["fallback_cause"]
        assert trainer.host.log("create_qp") == reader.host.log("create_qp") == []


def test_case_1_within_a_node_needs_no_nic(lab):
    node = lab.node("both", p4d(1))
    lab.push(node, big_model())
    assert set(node.ctl("pull", "policy", lab.cluster.folder / "out")["bytes_by_transport"]) == {
        "shm"
    }
    assert node.host.bytes_read() == {}


def erdma_as_roce(node):
    fields = {"driver": "erdma", "gbps": 100, "mtu": 1024}
    return [roce(f"erdma_{i}", f"172.16.{i}.{node}", **fields) for i in range(2)]


def test_case_3_erdma_gets_plain_verbs(lab):
    trainer, reader = lab.pair(erdma_as_roce)
    sync = lab.sync(trainer, reader, big_model())
    assert (sync.transports, rails(sync.route)) == ({"verbs"}, twins("erdma_0", "erdma_1"))
    port = device(reader, "erdma_0:1")
    assert "do not work here" in finding(port, "no-dma-buf")["consequence"]
    assert "Gb/s" not in port["detail"]  # What it reports is a constant.


def test_case_4_isolated_rails_a_slow_port_and_a_dead_one(lab):
    trainer, reader = lab.pair(ten_ports)
    good = [f"mlx5_{i}" for i in (0, 1, 2, 5, 6, 7, 8, 9)]
    sync = lab.sync(trainer, reader, big_model())
    assert (sync.transports, rails(sync.route)) == ({"verbs"}, twins(*good))
    assert list(reader.host.bytes_read().keys() - good) == []
    assert len(reader.host.bytes_read()) == 8
    assert "mlx5_3:1 [slow-port], mlx5_4:1 [port-down]" in sync.report["routes"][0]["reason"]

    pairs = reader.ctl("doctor", "--peer=trainer")["peer"]["pairs"]
    across = next(p for p in pairs if (p["port"], p["peer_port"]) == ("mlx5_2:1", "mlx5_5:1"))
    message = finding(across, "no-arp-reply")["message"]
    assert "mlx5_2:1 (10.2.0.2 on eth-mlx5_2) from the peer's mlx5_5:1 (10.5.0.1 on eth" in message
    assert "errno 110" in message


def test_case_5_a_slow_bond_among_the_devices(lab):
    def nics(node):
        members = {"ens1": "up", "ens2": "up"}
        bond = roce("mlx5_bond_0", f"192.168.0.{node}", gbps=25, bond=members)
        fast = [dataclasses.replace(nic, gbps=200) for nic in isolated_rails(node, 5)]
        return [bond, *fast[:4], dataclasses.replace(fast[4], up=False)]

    trainer, reader = lab.pair(nics)
    sync = lab.sync(trainer, reader, big_model())
    good = [f"mlx5_{i}" for i in range(4)]
    assert (sync.transports, rails(sync.route)) == ({"verbs"}, twins(*good))
    assert sorted(reader.host.bytes_read()) == good
    assert codes(sync.route) == {"slow-port", "port-down"}


class TestCase6:
    def routed(self, node, **fields):
        return [roce("mlx5_0", f"10.{node}.0.1", router="spine", **fields)]

    def test_the_gid_is_chosen_by_type_and_address(self, lab):
        trainer, reader = lab.pair(self.routed)
        assert lab.sync(trainer, reader).transports == {"verbs"}
        assert "RoCE v2, GID 3 (10.2.0.1" in device(reader, "mlx5_0:1")["detail"]

    def test_reaching_rts_is_no_proof(self, lab):  # LOUD
        trainer, reader = lab.pair(self.routed, "--gid-index=0")
        sync = lab.sync(trainer, reader)
        assert sync.transports == {"tcp"}
        assert "status 12, vendor error 129" in finding(sync.route, "no-response")["message"]
        assert "gid-not-routable" in codes(device(reader, "mlx5_0:1"))

    @pytest.mark.parametrize(
        ("flags", "transport"), [([], "tcp"), (["--gid-index=mlx5_0:1=2"], "verbs")]
    )
    def test_where_only_v1_passes_the_override_finds_it(self, lab, flags, transport):
        sync = lab.sync(*lab.pair(lambda node: one_roce(node, drops_version=2), *flags))
        assert sync.transports == {transport}
        assert ("--gid-index" in sync.route["fallback_cause"]) == (transport == "tcp")


class TestCase8:
    def pod(self, node, first=4):
        own = [Gid(first, f"fe80::{node}", 1, 64), Gid(first + 1, f"fe80::{node}", 2, 64)]
        own += [Gid(first + 2, f"10.0.0.{node}", 1), Gid(first + 3, f"10.0.0.{node}", 2)]
        return one_roce(node, gids=[Gid(1, f"10.0.0.10{node}", ours=False), *own])

    def test_each_pod_finds_its_own_entry_and_follows_a_change(self, lab):
        trainer, reader = lab.node("trainer", self.pod(1, 8)), lab.node("reader", self.pod(2))
        assert lab.sync(trainer, reader).transports == {"verbs"}
        assert "GID 11 " in device(trainer, "mlx5_0:1")["detail"]
        assert codes(device(reader, "mlx5_0:1")) == {"gid-table-sparse"}

        reader.host.change("mlx5_0", gids=self.pod(2, 12)[0].gids)
        eventually(lambda: "GID 15 " in device(reader, "mlx5_0:1")["detail"])
        eventually(lambda: lab.sync(trainer, reader).transports == {"verbs"})

    @pytest.mark.parametrize(
        ("index", "code", "text"),
        [(1, "gid-unusable", "errno 19"), (3, "gid-override-invalid", "7 (v2")],
    )
    def test_a_forced_index_that_is_not_the_pods(self, lab, index, code, text):
        sync = lab.sync(*lab.pair(self.pod, f"--gid-index={index}"))
        assert sync.transports == {"tcp"}
        assert text in finding(sync.route, code)["message"]


@pytest.mark.parametrize("mtus", [(4096, 1024), (1024, 4096)])
def test_case_9_both_ends_take_the_smaller_mtu(lab, mtus):
    sync = lab.sync(*lab.pair(lambda node: one_roce(node, mtu=mtus[node - 1])))
    assert sync.transports == {"verbs"}
    assert sync.route["rails"][0]["detail"] == "MTU 1024, 2 queue pairs"
    assert (
        f"{mtus[1]} here and {mtus[0]} on the peer"
        in finding(sync.route, "mtu-mismatch")["message"]
    )


def test_case_10_rails_are_paired_by_subnet_and_not_by_name(lab):
    trainer = lab.node("trainer", isolated_rails(1, 8))
    reader = lab.node("reader", [roce(f"mlx5_{i}", f"10.{(i + 5) % 8}.0.2") for i in range(8)])
    sync = lab.sync(trainer, reader, big_model())
    assert rails(sync.route) == {(f"mlx5_{i}:1", f"mlx5_{(i + 5) % 8}:1") for i in range(8)}
    assert (sync.transports, sync.route["findings"]) == ({"verbs"}, [])  # It is normal.
    assert len(reader.host.log("create_qp")) == 8 * 4  # Two for the self-test, and no wrong try.


@pytest.mark.parametrize(("state", "code"), [("up", "bond"), ("down", "bond-degraded")])
def test_case_11_a_bond_gets_several_flows(lab, state, code):
    bond = roce("mlx5_bond_0", "10.0.0.1", interface="bond0", bond={"ens1": "up", "ens2": state})
    trainer, reader = lab.node("trainer", [bond]), lab.node("reader", one_roce(2))
    assert lab.sync(trainer, reader, big_model()).transports == {"verbs"}
    assert len({flow for _, _, flow in reader.host.log("read")} - {"0"}) == 4
    assert f"ens2 is {state}" in finding(device(trainer, "mlx5_bond_0:1"), code)["message"]
    assert (
        reader.ctl("bench", "--peer=trainer", "--seconds=0.1")["rails"][0]["bytes_per_second"] > 0
    )


def test_case_13_infiniband_is_never_paired_with_ethernet(lab):
    def nics(node):
        management = roce("mlx5_0", f"192.168.0.{node}", gbps=25, lid=1)
        return [management, *(infiniband(f"mlx5_{i}") for i in range(1, 5))]

    trainer, reader = lab.pair(nics)
    sync = lab.sync(trainer, reader)
    assert rails(sync.route) == twins("mlx5_1", "mlx5_2", "mlx5_3", "mlx5_4")
    assert (sync.transports, codes(sync.route)) == ({"verbs"}, {"slow-port"})
    pairs = reader.ctl("doctor", "--peer=trainer")["peer"]["pairs"]
    assert sum(codes(pair) == {"link-layer-mismatch"} for pair in pairs) == 8


@pytest.mark.parametrize(
    ("theirs", "ours", "code", "text"),
    [
        ([], [infiniband("mlx5_0")], "no-rdma-device", "on node 'trainer'"),
        ([infiniband("mlx5_0")], [], "no-rdma-device", "on this node"),
        (one_roce(1), [infiniband("mlx5_0")], "link-layer-mismatch", "is InfiniBand but"),
        (p5(1), [infiniband("mlx5_0")], "peer-lacks-transport", "node 'trainer'"),
    ],
)
def test_case_14_unlike_nodes_agree_on_tcp(lab, theirs, ours, code, text):
    sync = lab.sync(lab.node("trainer", theirs), lab.node("reader", ours))
    assert sync.transports == {"tcp"}
    assert text in finding(sync.route, code)["message"]


def test_case_16_irdma_gets_only_the_three_transitions(lab):
    trainer, reader = lab.pair(
        lambda n: [roce("irdma0", f"10.0.0.{n}", driver="ice", lid=1, gbps=100)]
    )
    assert lab.sync(trainer, reader).transports == {"verbs"}
    port = device(reader, "irdma0:1")
    assert port["detail"].startswith("Intel irdma RoCE v2")  # Its LID does not make it InfiniBand.
    assert port["findings"] == []


class TestCase17:
    @pytest.mark.parametrize("nics", [one_roce, p4d])
    def test_a_limit_that_no_model_fits(self, lab, nics):
        sync = lab.sync(*lab.pair(nics, "--host-memory=1GiB", memlock=64 * 1024))
        assert sync.transports == {"tcp"}
        low = finding(sync.route, "memlock-low")
        assert "only 64" in low["message"]
        assert f"once for each of {len(nics(1))} ports" in low["message"]
        assert "ulimit -l unlimited" in low["fix"]

    def test_a_limit_that_only_some_nics_fit_in(self, lab):
        trainer = lab.node("trainer", isolated_rails(1, 4))
        reader = lab.node("reader", isolated_rails(2, 4), memlock=70 * 2**20)
        assert codes(device(reader, "mlx5_0:1")) == {"memlock-tight"}
        sync = lab.sync(trainer, reader, big_model())
        assert (sync.transports, len(reader.host.bytes_read())) == ({"verbs"}, 2)
        assert "errno 12" in finding(sync.route, "memlock-low")["message"]


@pytest.mark.parametrize(
    ("fields", "facts", "code", "text"),
    [
        (
            {},
            {"without": ["libibverbs.so.1"]},
            "verbs-library-missing",
            "cannot open shared object",
        ),
        ({"provider": "missing"}, {}, "provider-missing", "no userspace device-specific driver"),
        ({"provider": "mismatched"}, {}, "provider-abi-mismatch", "ABI of 6 (supports 1 to 1)"),
    ],
)
def test_case_19_a_device_that_libibverbs_leaves_out(lab, fields, facts, code, text):
    def nics(node):
        return [roce("bnxt_re0", f"10.0.0.{node}", driver="bnxt_en", **fields)]

    trainer, reader = lab.pair(nics, **facts)
    sync = lab.sync(trainer, reader)
    assert sync.transports == {"tcp"}
    assert text in finding(sync.route, code)["message"]
    seen = device(reader, "bnxt_re0:1")["facts"]
    assert (seen["in_sysfs"], seen["in_verbs_list"]) == ("yes", "no")


def test_bnxt_re_with_its_provider_is_plain_roce(lab):
    trainer, reader = lab.pair(lambda node: [roce("bnxt_re0", f"10.0.0.{node}", driver="bnxt_en")])
    assert lab.sync(trainer, reader).transports == {"verbs"}
    assert device(reader, "bnxt_re0:1")["detail"].startswith("Broadcom bnxt_re")


def test_case_22_registrations_and_reads_are_split(lab):
    def nics(node):  # Odd sizes, so that the two ends' boundaries differ.
        return one_roce(node, driver="ionic", max_mr_size=node * 1_500_001, max_message=100_000)

    trainer, reader = lab.pair(nics)
    assert lab.sync(trainer, reader, big_model()).transports == {"verbs"}
    assert codes(device(reader, "mlx5_0:1")) == {"registration-split", "unknown-vendor"}


class TestCase23:
    def test_steps_register_nothing_new(self, lab):
        trainer, reader = lab.pair(one_roce)
        counts = []
        for _ in range(8):
            assert lab.sync(trainer, reader).transports == {"verbs"}
            counts.append([len(node.host.log("register")) for node in (trainer, reader)])
        assert counts[-1] == counts[3]
        assert int(device(trainer, "mlx5_0:1")["facts"]["memory_regions"]) <= 5

    @pytest.mark.parametrize(
        "limit", [{"max_mr": 8}, {"mr_failure_after": 4}], ids=["budget", "nic"]
    )
    def test_running_out_of_regions_stays_on_rdma(self, lab, limit):
        nodes = lab.pair(lambda node: one_roce(node, max_mr_size=2**26, **limit))
        assert lab.sync(*nodes, big_model()).transports == {"verbs"}
        assert all("nic-full" in codes(device(node, "mlx5_0:1")) for node in nodes)

    def test_with_no_region_even_for_its_pool_a_holder_steps_down(self, lab):
        trainer = lab.node("trainer", one_roce(1, max_mr_size=2**22, mr_failure_after=4))
        sync = lab.sync(trainer, lab.node("reader", one_roce(2)), big_model())
        assert "tcp" in sync.transports  # Pieces in the first regions may have gone by RDMA.
        assert "on the holder" in finding(sync.route, "too-many-registrations")["message"]


@pytest.mark.parametrize("release", [1, 2])
def test_case_26_p4d_reads_natively_though_it_cannot_write(lab, release):
    sync = lab.sync(*lab.pair(p4d, libfabric=release))
    assert (sync.transports, sync.route["findings"]) == ({"libfabric"}, [])
    assert {rail["detail"] for rail in sync.route["rails"]} == {"native reads"}


@pytest.mark.parametrize(
    ("native", "release"),
    [((True, False), 2), ((False, True), 2), ((False, False), 1)],
    ids=["reader", "holder", "old_library"],
)
def test_case_27_emulation_is_named_and_not_used(lab, native, release):
    pair = lab.pair(lambda node: p4d(node, native_read=native[node - 1]), libfabric=release)
    sync = lab.sync(*pair)
    assert sync.transports == {"tcp"}
    assert "would emulate reads" in finding(sync.route, "reads-emulated")["message"]


@pytest.mark.parametrize(
    "ours", [p4d(2, cut=True, wiring="another group"), p5(2)], ids=["group", "family"]
)
def test_case_28_efa_that_never_answers(lab, ours):
    sync = lab.sync(lab.node("trainer", p4d(1)), lab.node("reader", ours))
    assert sync.transports == {"tcp"}
    fix = finding(sync.route, "efa-unreachable")["fix"]
    assert all(word in fix for word in ("security group", "zone", "VPC", "instance families"))


def test_case_29_nothing_forks_once_a_nic_is_open_and_clients_load_no_rdma_library(lab):
    trainer, reader = lab.pair(p5)
    assert lab.sync(trainer, reader).transports == {"libfabric"}
    assert codes(reader.ctl("doctor", "--peer=trainer")["route"]) == set()
    client = lab.host(p5(3))
    reader.ctl("pull", "policy", lab.cluster.folder / "out", **client.variables)
    assert client.log("dlopen") == []
    linked = subprocess.check_output(["ldd", BIN / "rdmactl"], text=True)
    assert "libnghttp2" in linked
    assert not any(name in linked for name in ("libfabric", "libibverbs", "librdmacm"))


class TestCase30:
    def nics(self, node):
        return [iwarp(f"erdma_{i}", f"172.16.{i}.{node}") for i in range(2)]

    def test_iwarp_connects_through_rdma_cm(self, lab):
        trainer, reader = lab.pair(self.nics, "--gid-index=1")  # As its documentation says to.
        sync = lab.sync(trainer, reader, big_model())
        assert (sync.transports, rails(sync.route)) == ({"verbs"}, twins("erdma_0", "erdma_1"))
        assert {rail["detail"] for rail in sync.route["rails"]} == {"through rdma_cm"}
        assert "iwarp" in codes(device(reader, "erdma_0:1"))

    def test_without_rdma_cm_it_names_the_module_parameter(self, lab):
        sync = lab.sync(*lab.pair(self.nics, without=["librdmacm.so.1"]))
        assert sync.transports == {"tcp"}
        assert "compat_mode" in finding(sync.route, "rdma-cm-missing")["fix"]

    def test_the_two_modes_do_not_pair(self, lab):
        sync = lab.sync(lab.node("trainer", self.nics(1)), lab.node("reader", erdma_as_roce(2)))
        assert (sync.transports, codes(sync.route)) == ({"tcp"}, {"link-layer-mismatch"})


def test_case_31_every_connection_has_fresh_queue_pairs_even_when_both_sides_open_at_once(lab):
    trainer, reader = lab.pair(erdma_as_roce)
    for _ in range(3):
        for opening in [node.start_ctl("peers") for node in (trainer, reader)]:
            assert '"transport": "verbs"' in opening.communicate()[0]
        sync = lab.sync(trainer, reader)
        assert (sync.transports, sync.route["findings"]) == ({"verbs"}, [])
        reader.restart()
    # Those of the reader's earlier lives have been destroyed.
    eventually(lambda: len(trainer.host.log("create_qp")) == len(trainer.host.log("destroy_qp")))
