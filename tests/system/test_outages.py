"""Real nodes that lose only the catalog. tests/sim/outage_test.cc has the rarer cases."""

import shutil
import signal

import pytest

from tests.system.catalogs import versions
from tests.system.helpers import eventually, fails, pulled, waits_for
from tests.system.namespaces import Lan
from tests.system.stores import push, step

CATALOG, HOLDER = "10.0.0.1", "10.0.0.2"


@pytest.fixture
def nodes(cluster):
    """The catalog's host, a holder and a reader."""
    with Lan(cluster) as lan:
        flags = ["--listen=0.0.0.0:7450", f"--join={CATALOG}:7450", "--insecure"]
        names = enumerate(["catalog", "holder", "reader"], 1)
        daemons = [lan.host(name, f"10.0.0.{i}/24").launch(*flags) for i, name in names]
        for daemon in daemons:
            daemon.wait_ready()
        yield daemons


def test_a_holder_that_has_lost_only_the_catalog_serves(nodes):
    _, holder, reader = nodes
    push(holder, 1)
    holder.host.block(CATALOG)
    eventually(lambda: "node 'holder' has left" in reader.log.read_text())
    assert pulled(reader) == step(1)


def test_a_reader_that_is_cut_off_gets_the_newest_or_an_error(nodes):  # CURRENT
    _, holder, reader = nodes
    push(holder, 1)
    assert pulled(reader) == step(1)
    reader.host.block(CATALOG)
    waits_for(reader, "cannot join the catalog")
    push(holder, 2)
    assert pulled(reader) == step(2)
    assert "may be out of date" in reader.ctl("ls")["warning"]

    reader.host.block(HOLDER)
    push(holder, 3)
    with fails("cannot tell which version is the newest", "node 'holder' cannot be asked"):
        pulled(reader, "--timeout=5")


@pytest.mark.parametrize("flags", [[], ["--version=2"]])
def test_what_only_the_catalogs_host_saw_removed_stays_removed(cluster, flags):
    host, holder = cluster.node("host"), cluster.node("holder")
    for version in (1, 2):
        push(holder, version)
    holder.process.send_signal(signal.SIGSTOP)
    push(host, 1, "--namespace=other")  # This uses up the holder's last watch.
    host.ctl("rm", "policy", *flags)
    host.kill()
    holder.process.send_signal(signal.SIGCONT)
    waits_for(holder, "cannot join the catalog")
    assert versions(holder) == [1, 2]
    host.restart()
    holder.wait_ready()
    assert versions(host) == versions(holder) == ([1] if flags else [])


def test_a_removal_does_not_take_a_backup_that_is_put_back(cluster, persist, store):
    daemon = cluster.alone("solo", *persist)
    push(daemon, 1)
    shutil.copytree(store / "default", cluster.folder / "backup")
    daemon.ctl("rm", "policy")
    daemon.kill()
    shutil.copytree(cluster.folder / "backup", store / "default", dirs_exist_ok=True)
    daemon.restart()
    assert pulled(daemon) == step(1)
