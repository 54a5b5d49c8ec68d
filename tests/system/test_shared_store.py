"""Two clusters with one store."""

import os
import signal
import time

from tests.system.catalogs import join, versions
from tests.system.helpers import eventually, fails, logs, pulled, run, waits_for
from tests.system.stores import entries, push, stalling_disk, step
from tools.cluster import finish

REFUSAL = ("in use by node 'first'", "its own --cluster", "[store-taken]")


def claims(store):
    return list((store / ".claims/default").iterdir())


def test_the_second_cluster_neither_writes_nor_reads_nor_removes(cluster, persist, store):
    first = cluster.alone("first", *persist)
    for version in (4, 5):
        push(first, version)
    second = cluster.alone("second", *persist)
    for flags in ([], ["--run=mine"], ["--force"]):
        with fails(*REFUSAL):
            push(second, 9, *flags)
    assert versions(second) == []
    with fails("there is no model"):
        second.ctl("rm", "policy")
    assert [finding["code"] for finding in second.ctl("status")["store_findings"]] == [
        "store-taken"
    ]
    assert "[store-taken]" in run("rdmactl", "status", "--socket", second.socket)[1]
    assert "[store-taken]" in second.log.read_text()

    first.kill()  # The second does not take its versions over, but its own next life does.
    with fails(*REFUSAL):
        push(second, 9)
    first.restart()
    assert (entries(store), pulled(first)) == (["version-4", "version-5"], step(5))
    push(first, 6)


def test_of_clusters_that_start_together_exactly_one_gets_it(cluster, persist, model_file):
    daemons = [cluster.launch(f"rival-{i}", *persist) for i in range(3)]
    for daemon in daemons:
        daemon.wait_ready()
    codes = [run("rdmactl", "push", "policy", model_file, "--socket", d.socket)[0] for d in daemons]
    assert codes.count(0) == 1


def test_clusters_with_their_own_ids_are_kept_apart(cluster, persist):
    daemons = [cluster.alone(name, *persist, "--cluster", name) for name in ("first", "second")]
    for version, daemon in enumerate(daemons, 1):
        push(daemon, version)
    for version, daemon in enumerate(daemons, 1):
        daemon.restart()
        assert pulled(daemon) == step(version)


def test_the_disk_route_of_a_second_cluster_deletes_nothing(cluster, persist, store):
    push(cluster.alone("first", *persist), 1)
    flags = ["--transports=disk", "--store", store]
    reader, trainer = cluster.node("reader", *flags), cluster.node("trainer", *flags)
    push(trainer, 2)
    with fails(*REFUSAL):
        pulled(reader)
    trainer.ctl("rm", "policy")
    assert entries(store) == ["version-1"]


def test_a_cluster_keeps_its_store_when_its_catalog_restarts(cluster, catalog, persist):
    (old,) = join(cluster, catalog.url, "old", flags=persist)
    push(old, 1)
    catalog.wipe()
    (new,) = join(cluster, catalog.url, "new", flags=persist)
    push(new, 2)
    push(old, 3)
    assert pulled(new) == step(3)


def test_a_claim_from_another_machine_counts_until_it_is_stale(cluster, persist, store):
    (store / ".claims/default").mkdir(parents=True)
    claim = store / f".claims/default/hold-{1:016x}-{2:016x}-{3:016x}-far%20away"
    claim.touch()
    daemon = cluster.launch("near", *persist)
    waits_for(daemon, "whether node 'far away', which is not in this cluster, still uses the store")
    os.utime(claim, (time.time() - 60,) * 2)
    daemon.wait_ready()
    push(daemon, 1)
    assert not claim.exists()
    assert daemon.stop() == 0
    assert claims(store) == []  # So the next job need not wait.


def test_a_daemon_that_is_cut_off_is_not_taken_for_another_cluster(cluster, persist, store):
    (store / ".claims/default").mkdir(parents=True)
    (store / f".claims/default/hold-{0:016x}-{2:016x}-{3:016x}-adrift").touch()
    waits_for(cluster.launch("near", *persist), "not ready: node 'adrift' has claimed the store")


def test_writes_that_hang_do_not_end_a_claim(cluster, persist, store, stall, model_file):
    daemon = cluster.alone("busy", *persist, **stalling_disk(stall))
    stall.touch()
    pushes = [daemon.start_ctl("push", f"model-{i}", model_file) for i in range(40)]
    logs(daemon, "committed", times=len(pushes))  # That is more than the store has workers.
    (claim,) = claims(store)
    before = claim.stat().st_mtime_ns
    eventually(lambda: claim.stat().st_mtime_ns != before)
    stall.unlink()
    for process in pushes:
        finish(process)


def test_a_cluster_that_was_taken_for_dead_gives_way(cluster, persist, store):
    frozen = cluster.alone("frozen", *persist)
    push(frozen, 1)
    frozen.process.send_signal(signal.SIGSTOP)
    os.utime(*claims(store), (time.time() - 60,) * 2)
    first = cluster.alone("first", *persist)
    push(first, 2)
    frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: "[store-taken]" in frozen.log.read_text())
    with fails(*REFUSAL):
        push(frozen, 3)
    assert entries(store) == ["version-1", "version-2"]
