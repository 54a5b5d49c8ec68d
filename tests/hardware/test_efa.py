"""libfabric's real efa provider, in both releases, over modelled devices."""

import re
from pathlib import Path

import pytest

from tests.doubles.hosts import efa
from tests.hardware.lab import big_model, by_name, finding, p4d, p5
from tests.system.helpers import eventually, run, unless_sanitized

SOURCE = Path(__file__).parent.parent / "transports" / "efa_test.cc"
CASES = re.findall(r"TEST_F\(Efa, (\w+)\)", SOURCE.read_text())
releases = pytest.mark.parametrize("release", [1, 2])


@releases
@pytest.mark.parametrize("case", CASES)
def test_a_port(lab, case, release):
    host = lab.host([efa(f"efa{i:02}") for i in range(12)], libfabric=release)
    status, output, errors = run("efa_test", f"--gtest_filter=Efa.{case}", **host.variables)
    assert status == 0, output + errors
    assert "[  PASSED  ] 1 test." in output


@pytest.mark.parametrize("pair", [(1, 1), (1, 2), (2, 1)], ids=str)
def test_p5_reads_natively_from_the_first_probe_whatever_the_releases(lab, pair):
    trainer = lab.node("trainer", p5(1), libfabric=pair[0])
    reader = lab.node("reader", p5(2), libfabric=pair[1])
    sync = lab.sync(trainer, reader, big_model())
    assert {rail["detail"] for rail in sync.route["rails"]} == {"native reads"}
    assert sum(reader.host.bytes_read().values()) >= sync.report["bytes"] > 10**7
    assert max(int(size) for _, size in reader.host.log("receive")) < 100


@releases
def test_with_native_reads_turned_off_no_packet_is_sent(lab, release):  # ALONE
    pair = lab.pair(p4d, libfabric=release, variables={"FI_EFA_USE_DEVICE_RDMA": "0"})
    sync = lab.sync(*pair)
    assert sync.transports == {"tcp"}
    assert "FI_EFA_USE_DEVICE_RDMA=0" in finding(sync.route, "reads-emulated")["fix"]
    assert [node.host.log("read") + node.host.log("receive") for node in pair] == [[], []]


def test_a_pull_outlives_its_holder(lab):  # BOUNDED
    def nics(node, **fields):
        return p4d(node, **fields)[:1]

    slow = {"bytes_per_second": 4_000_000}
    relay = lab.node("relay", nics(1))
    trainer, reader = lab.node("trainer", nics(2, **slow)), lab.node("reader", nics(3, **slow))
    lab.push(trainer, big_model())
    pull = lab.start_pull(reader)
    eventually(lambda: sum(reader.host.bytes_read().values()) > 10**6)
    trainer.kill()
    _, errors = pull.communicate(timeout=60)
    assert (pull.returncode != 0, "trainer" in errors) == (True, True), errors
    reader.host.change("rdmap16s27", bytes_per_second=0)
    assert lab.sync(relay, reader).transports == {"libfabric"}


def test_a_device_with_no_queue_pair_left_says_so(lab):
    node = lab.node("node", p4d(1, max_qp=1)[:1])
    port = by_name(node.ctl("devices"))["rdmap16s27:1"]
    assert not port["usable"]
    assert any("of the device's queue pairs" in seen["message"] for seen in port["findings"])


@releases
def test_a_device_is_not_taken_for_one_with_a_shorter_name(lab, release):
    node = lab.node("node", [efa("efa_1"), efa("efa_10")], libfabric=release)
    ports = by_name(node.ctl("devices"))
    assert (ports["efa_1:1"]["usable"], ports["efa_10:1"]["usable"]) == (True, release == 2)
    if release == 1:
        assert (
            "open efa_1 in" in finding(ports["efa_10:1"], "libfabric-provider-missing")["message"]
        )


@releases
@unless_sanitized("measures memory")
@pytest.mark.long
def test_a_device_takes_little_memory_and_none_in_dev_shm(lab, release):
    def resident_mib(count):
        node = lab.node(f"node{count}", [efa(f"e{i:02}") for i in range(count)], libfabric=release)
        assert (
            sum(port["usable"] for port in node.ctl("devices")["devices"] if port["rdma"]) == count
        )
        process = Path(f"/proc/{node.process.pid}")
        assert "/dev/shm" not in (process / "maps").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())[1]) / 1024

    each = (resident_mib(32) - resident_mib(1)) / 31
    print(f"{each:.1f} MiB for a device")
    assert each < {1: 130, 2: 24}[release]  # 76 of that is in the address vectors of 1.17.


def test_a_slow_child_is_waited_for(lab):
    node = lab.node("node", p4d(1, register_seconds_per_gib=7400)[:1])  # 17 s for its first pool.
    node.host.change("rdmap16s27", register_seconds_per_gib=0)

    def port():
        return by_name(node.ctl("devices"))["rdmap16s27:1"]

    assert "more than 15.0 s" in finding(port(), "libfabric-slow")["message"]
    eventually(lambda: port()["usable"], seconds=60)
