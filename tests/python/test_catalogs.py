"""Groups with both catalogs. sim/growth_test.cc counts what the built-in one costs."""

import contextlib
import shutil

import numpy as np
import pytest

import rdmad
from tests.python.helpers import raises
from tests.system.catalogs import BuiltIn, join
from tests.system.etcd import Etcd
from tests.system.helpers import eventually


class Fleet:
    """A trainer on the first node, and ranks that subscribe on the others."""

    def __init__(self, stack, cluster, url, nodes, model="m"):
        self.model, self.version, self.ranks = model, 0, []
        self.nodes = join(cluster, url, *[f"{model}{i}" for i in range(nodes + 1)])
        self.trainer, *self.clients = [
            stack.enter_context(rdmad.connect(node.socket)) for node in self.nodes
        ]

    def subscribe(self, size, ranks=None, group="g"):
        for rank in ranks or range(size):
            client = self.clients[len(self.ranks) % len(self.clients)]
            into = {"w": np.zeros(8)}
            self.ranks.append(client.subscribe(self.model, into, group=group, rank=rank, size=size))

    def commit(self):
        self.version += 1
        weights = {"w": np.full(8, float(self.version))}
        self.trainer.push(self.model, weights, version=self.version).wait_committed()

    def install(self, first=0, end=None):
        for rank in self.ranks[first:end]:
            assert rank.wait(60).install().version == self.version

    def step(self):
        self.commit()
        self.install()
        self.trainer.wait_installed(self.model, self.version, groups=["g"], timeout=60)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def etcd(stack):
    return stack.enter_context(Etcd())


@pytest.fixture(params=["built-in", "etcd"])
def catalog(request, cluster):
    return BuiltIn(cluster) if request.param == "built-in" else request.getfixturevalue("etcd")


def test_a_group_names_who_is_late_and_outlasts_its_catalog(stack, cluster, catalog):
    fleet = Fleet(stack, cluster, catalog.url, nodes=2)
    fleet.subscribe(size=20)
    fleet.step()
    fleet.commit()
    fleet.install(end=19)
    with raises(rdmad.DeadlineExceededError, "for rank 19 to take version 2"):
        fleet.ranks[1].wait(2)
    with raises(rdmad.DeadlineExceededError, "waits for rank 19", "serves version 1"):
        fleet.trainer.wait_installed("m", 2, timeout=0.5)

    catalog.wipe()
    fleet.install(first=19)
    fleet.step()
    assert [reader.version for reader in fleet.trainer.readers("m")] == [3] * 20


def test_etcd_takes_back_all_the_seats_of_the_largest_group_at_once(stack, cluster, etcd):
    fleet = Fleet(stack, cluster, etcd.url, nodes=1)
    fleet.subscribe(size=1024, ranks=range(0, 1024, 16))
    etcd.wipe()
    etcd.wait_healthy()
    eventually(lambda: sum("//seats-" in key for key in etcd.list_keys()) == 64)


def test_a_group_is_brought_up_to_date_in_an_etcd_from_a_backup(stack, cluster, etcd, tmp_path):
    fleet = Fleet(stack, cluster, etcd.url, nodes=2)
    fleet.subscribe(size=2)
    fleet.step()
    fleet.commit()
    for client in fleet.clients:
        eventually(lambda c=client: c.readers("m"))
    data = etcd.members[0].data
    etcd.stop()
    shutil.copytree(data, tmp_path / "backup", ignore=shutil.ignore_patterns("*.tmp"))
    etcd.resume()
    fleet.install()
    etcd.kill()
    shutil.rmtree(data)
    shutil.move(tmp_path / "backup", data)
    etcd.restart()
    with raises(rdmad.DeadlineExceededError):  # It is not offered version 2 again.
        fleet.ranks[0].wait(4)
    fleet.step()


def test_etcd_sends_a_group_the_same_for_each_rank(stack, cluster, etcd):
    def measure(nodes):
        fleet = Fleet(stack, cluster, etcd.url + f"/of{nodes}", nodes, model=f"m{nodes}-")
        fleet.subscribe(size=8 * nodes)
        fleet.step()
        name = "etcd_network_client_grpc_sent_bytes_total"
        before = etcd.members[0].metric(name)
        for _ in range(3):
            fleet.step()
        return etcd.members[0].metric(name) - before

    assert measure(8) < 4 * 2 * measure(2)  # Quadratic growth would be sixteenfold.
