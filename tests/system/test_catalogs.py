"""One suite for both catalogs, with real daemons."""

import time

import pytest

from tests.system.catalogs import join, versions
from tests.system.helpers import Tap, eventually, fails, pulled, waits_for

LEASE_SECONDS = 10


def peers(daemon):
    return {peer["node"] for peer in daemon.ctl("peers")["peers"]} - {"catalog"}


def test_every_node_sees_each_decision_at_once(cluster, catalog, puppet):
    a, b, c = join(cluster, catalog.url, "a", "b", "c")
    ranks = [puppet(node, rank, 2, rows=300, RDMAD_RUN="first") for rank, node in enumerate([a, b])]
    reader = puppet(c, rows=300)
    for version in range(1, 21):
        for rank in ranks:
            rank.do(f"fill {version}", f"push {version} 30")
        for rank in ranks:
            rank.do("commit")
        assert reader.pull() == f"{version} first"
        assert reader.holds(version)
    c.ctl("rm", "policy", "--version=19")
    assert versions(a) == [20]

    puppet(c, rows=300, RDMAD_RUN="second").publish(1)
    with fails("run 'first' is fenced"):
        ranks[0].publish(21)


def test_of_two_nodes_that_race_for_a_version_at_most_one_wins(cluster, catalog, puppet):  # WHOLE
    nodes = join(cluster, catalog.url, "a", "b")
    rivals, reader = [puppet(node, rows=300) for node in nodes], puppet(nodes[0], rows=300)
    won = 0
    for version in range(1, 21):
        for step, rival in enumerate(rivals):
            rival.do(f"fill {100 * version + step}")
        for rival in rivals:
            rival.send(f"push {version} 30\ncommit")
        answers = [[rival.process.stdout.readline() for _ in range(2)] for rival in rivals]
        winners = [i for i, both in enumerate(answers) if all(a.startswith("ok") for a in both)]
        assert len(winners) <= 1
        for winner in winners:
            reader.pull(version)
            assert reader.holds(100 * version + winner)
            won += 1
    assert won > 0


def test_a_node_that_stops_leaves_at_once_and_a_killed_one_in_time(cluster, catalog, puppet):
    stays, stops, dies = join(cluster, catalog.url, "stays", "stops", "dies")  # BOUNDED
    assert peers(stays) == {"stops", "dies"}
    assert stops.stop() == 0
    eventually(lambda: peers(stays) == {"dies"}, seconds=3)

    survivor = puppet(stays, 0, 3)
    puppet(dies, 1, 3).do("push 1 60")
    survivor.do("push 1 60")
    dies.ctl("ls")  # Its part is in the catalog by now.
    dies.kill()
    killed = time.monotonic()
    with fails("node 'dies', which held rank 1, died"):
        survivor.do("commit")
    assert time.monotonic() - killed < LEASE_SECONDS + 3
    assert peers(stays) == set()


def test_a_name_is_kept_from_a_twin_but_not_from_its_own_next_life(cluster, catalog):
    (node,) = join(cluster, catalog.url, "node")
    flags = ["--listen=127.0.0.1:0", "--join", catalog.url, "--node-name=node"]
    twin = cluster.launch("twin", *flags)
    waits_for(twin, "already has the name")
    assert twin.stop() == 0
    started = time.monotonic()
    node.restart()
    assert time.monotonic() - started < LEASE_SECONDS / 2


@pytest.mark.parametrize(("blow", "cure"), [("kill", "restart"), ("stop", "resume")])
def test_transfers_outlive_an_outage_and_commits_wait(cluster, catalog, puppet, blow, cure):
    (reader_node,) = join(cluster, catalog.url, "reader")
    tap = Tap(cluster, "trainer", "--join", catalog.url)
    try:
        trainer, reader = puppet(tap.daemon, rows=32_000), puppet(reader_node, rows=32_000)
        trainer.publish(1)
        trainer.publish(2)
        tap.arm(pause_after=8_000_000)
        reader.do("stage 1 60")
        assert tap.paused.wait(30)

        getattr(catalog, blow)()
        for node in (reader_node, tap.daemon):
            waits_for(node, "cannot join the catalog")
        tap.flow.set()
        reader.do("install", "release")
        assert reader.holds(1)
        assert reader.pull() == "2"  # One that begins during the outage.
        assert reader.holds(2)

        trainer.do("fill 3", "push 3 60")
        assert versions(reader_node) == [1, 2]
        getattr(catalog, cure)()
        trainer.do("commit")
        reader.pull(3)
        assert reader.holds(3)
    finally:
        tap.close()


def test_the_nodes_refill_a_catalog_that_lost_everything(cluster, catalog, model, model_file):
    (trainer,) = join(cluster, catalog.url, "trainer")
    trainer.ctl("push", "policy", model_file, "--version=7")
    catalog.wipe()
    (newcomer,) = join(cluster, catalog.url, "newcomer")
    assert pulled(newcomer, "--version=7", "--timeout=20") == model
    assert newcomer.ctl("push", "policy", model_file, "--version=7")["run"] == "@2"


def test_records_outlive_the_nodes_and_weights_do_with_persist(cluster, catalog, model, model_file):
    persist = ["--store", cluster.folder / "store", "--persist"]
    (kept,) = join(cluster, catalog.url, "kept", flags=persist)
    (lost,) = join(cluster, catalog.url, "lost")
    kept.ctl("push", "kept", model_file)
    lost.ctl("push", "lost", model_file, "--version=5")
    eventually(lambda: kept.ctl("ls", "kept")["versions"][0]["folder"])
    assert kept.stop() == lost.stop() == 0

    (node,) = join(cluster, catalog.url, "next", flags=persist)
    assert pulled(node, "--timeout=20", name="kept") == model
    with fails("node 'lost'"):
        pulled(node, "--timeout=20", name="lost")
    assert node.ctl("push", "lost", model_file, "--version=1")["run"] == "@2"
    assert node.ctl("push", "lost", model_file, "--run=again")["version"] == 1
