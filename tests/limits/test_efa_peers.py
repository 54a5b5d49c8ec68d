"""One daemon, on libfabric's real efa provider, among a thousand modelled peers."""

import itertools
import re
import resource
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.doubles.hosts import efa
from tests.system.helpers import unless_sanitized
from tools.cluster import start

pytestmark = unless_sanitized("measures memory")

PEERS = 1000
PROBE_BYTES = "32768"


@dataclass
class Usage:
    queue_pairs: int
    most_queue_pairs: int
    address_handles: int
    most_address_handles: int
    sockets: int
    other_descriptors: int
    threads: int
    resident_mib: float

    @classmethod
    def of(cls, daemon):
        pid = daemon.process.pid
        ours = [int(n) for _, n, process in daemon.host.log("queue_pair") if int(process) == pid]
        pairs = list(itertools.accumulate(ours))
        handles = list(itertools.accumulate(int(n) for _, n in daemon.host.log("address_handle")))
        sockets = [fd.is_socket() for fd in Path(f"/proc/{pid}/fd").iterdir()]
        status = Path(f"/proc/{pid}/status").read_text()
        return cls(
            pairs[-1],
            max(pairs),
            handles[-1],
            max(handles),
            sockets.count(True),
            sockets.count(False),
            int(re.search(r"Threads:\s*(\d+)", status)[1]),
            round(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024, 1),
        )


def probes(host):
    return {nic for nic, size, _ in host.log("read") if size == PROBE_BYTES}


def crowd_host(lab):
    """Its devices share one folder in sysfs, which saves writing ten thousand files."""
    first, *others = (efa(f"efa{i:04}", in_sysfs=i == 0) for i in range(PEERS))
    host = lab.host([first, *others])
    for nic in others:
        Path(host.variables["SYSFS_PATH"], "class/infiniband", nic.name).symlink_to(first.name)
    return host


@pytest.fixture
def _many_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.usefixtures("_many_descriptors")
@pytest.mark.parametrize("release", [pytest.param(1, marks=pytest.mark.long), 2])
def test_a_thousand_peers_cost_no_endpoint_and_little_else(lab, release):  # BOUNDED
    daemon = lab.node("daemon", [efa("efa")], "--transports=libfabric", libfabric=release)
    host = crowd_host(lab)
    usage = {"alone": Usage.of(daemon)}
    with start("efa_crowd", daemon.address, **host.variables) as crowd:
        assert crowd.stdout.readline() == "joined\n"

        peers = daemon.ctl("peers")["peers"]
        rails = [[rail["detail"] for rail in peer["rails"]] for peer in peers]
        assert rails == [["native reads"]] * PEERS
        assert len({nic for nic, size in host.log("served") if size == PROBE_BYTES}) == PEERS
        usage["has read"] = Usage.of(daemon)

        print(file=crowd.stdin, flush=True)
        assert crowd.stdout.readline() == "read\n"
        assert len(probes(host)) == PEERS
        usage["was read"] = Usage.of(daemon)

    print(*(f"{when}: {figures}" for when, figures in usage.items()), sep="\n")
    alone, has_read, was_read = usage.values()
    assert was_read.most_queue_pairs == 2
    assert has_read.most_address_handles < PEERS / 4
    assert was_read.most_address_handles <= has_read.address_handles + PEERS  # While they stay.
    for later in (has_read, was_read):
        assert later.sockets < PEERS / 4
        assert later.other_descriptors < alone.other_descriptors + 20
        assert later.threads < alone.threads + 64
        assert later.resident_mib < alone.resident_mib + 64  # So under 66 KiB for a peer.
