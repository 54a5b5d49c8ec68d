"""Models that are large for a NIC's table of pages.

Sizes are 512 times smaller than real ones, and registration is as many times slower for each byte.
A chunk of 4 MiB thus takes as long as 2 GiB would. Pieces and pools are not scaled.
"""

import itertools

import numpy as np
import pytest

import rdmad
from tests.deploy.helpers import total, watched
from tests.doubles.hosts import efa, roce
from tests.hardware.lab import by_name, codes

SCALE = 512
MIB = 2**20
TABLE_BYTES = 96 * 2**30 // SCALE
LIMITS = {
    "max_pages": TABLE_BYTES // 4096,
    "max_mr_size": 64 * 2**30 // SCALE,
    # The slowest that was measured: pages that have never been touched.
    "register_seconds_per_gib": 0.79 * SCALE,
    "free_region_bytes": 64 * MIB,  # A pool, which really takes a sixteenth as long as a chunk.
}


def erdma(node):
    return [roce("erdma_0", f"10.0.0.{node}", driver="erdma", **LIMITS)]


def two_efas(_node):
    return [efa(f"rdmap{bus}s0", **LIMITS) for bus in (79, 80)]


def unknown_make(node):
    """Nothing says that it has a limit, until it refuses."""
    return [roce("ionic_0", f"10.0.0.{node}", driver="ionic", **LIMITS)]


class Loop:
    def __init__(self, lab, nics, size_bytes, **facts):
        hosts = [lab.host(nics(number), **facts) for number in (1, 2)]
        self.nodes = []
        for name, host in zip(("trainer", "reader"), hosts, strict=True):
            self.nodes.append(watched(lab.cluster, name, "--delta=never", **host.variables))
            self.nodes[-1].host = host
        self.clients = [rdmad.connect(node.socket) for node in self.nodes]
        words = np.arange(size_bytes // 4, dtype=np.uint32)
        self.trained = {f"w{i}": part for i, part in enumerate(np.split(words, 16))}
        self.served = {name: np.zeros_like(part) for name, part in self.trained.items()}
        self.versions = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.close()

    def step(self):
        """Returns the bytes that were registered meanwhile, on both nodes."""
        before, version = self.registered_bytes(), next(self.versions)
        for part in self.trained.values():
            part += 1
        self.clients[0].push("policy", self.trained, version=version)
        report = self.clients[1].pull("policy", self.served, version=version, timeout=120)
        assert set(report.bytes_by_transport) <= {"verbs", "libfabric"}
        assert all(np.array_equal(self.served[name], self.trained[name]) for name in self.served)
        return self.registered_bytes() - before

    def registered_bytes(self):
        return sum(int(size) for node in self.nodes for _, size in node.host.log("register"))

    def findings(self):
        ports = [port for node in self.nodes for port in by_name(node.ctl("devices")).values()]
        return [codes(port) for port in ports if port["rdma"]]

    def check_that_nothing_failed(self):
        assert total(self.nodes[1], "retries_total") == 0
        assert all("a rail from" not in node.log.read_text() for node in self.nodes)


@pytest.mark.parametrize(
    "nics", [erdma, pytest.param(two_efas, marks=pytest.mark.long), unknown_make]
)
def test_a_model_of_twice_the_table_stays_on_rdma(lab, nics):
    with Loop(lab, nics, 2 * TABLE_BYTES, huge_pages=False) as loop:
        # A snapshot's memory comes round every third step, and the first two rounds show that.
        registered = [loop.step() for _ in range(9)]
        assert registered[-3:] == [0, 0, 0], registered
        loop.check_that_nothing_failed()
        assert all("nic-full" in found for found in loop.findings())
        # Where the make tells, the table is never full, so NCCL's registrations cannot fail.
        refusals = [bool(node.host.log("out_of_pages")) for node in loop.nodes]
        assert refusals == [nics is unknown_make] * 2


def test_in_huge_pages_all_of_it_fits(lab):
    with Loop(lab, erdma, TABLE_BYTES) as loop:
        registered = [loop.step() for _ in range(6)]
        assert sum(registered) >= 5 * TABLE_BYTES  # Three snapshots and two copies.
        assert registered[-3:] == [0, 0, 0], registered
        loop.check_that_nothing_failed()
        assert not any("nic-full" in found for found in loop.findings())
