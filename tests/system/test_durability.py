"""A version that was reported durable can be pulled until a newer one is."""

import contextlib
import os
import random
import shutil
import signal
import threading
import time

import pytest

from tests.system.catalogs import join, versions
from tests.system.helpers import eventually, fails, pulled, run
from tests.system.stores import entries, push, stalling_disk, step
from tools import weights
from tools.cluster import CommandError

KILLS = int(os.environ.get("RDMAD_TEST_KILLS", "3"))
SEED = int(os.environ.get("RDMAD_TEST_SEED", "1"))
ROWS = 2000


class Loop(threading.Thread):
    """Pushes until its daemon dies, and waits for only some of its versions to be durable."""

    def __init__(self, trainer, last, dice):
        super().__init__()
        self.trainer, self.last, self.dice = trainer, last, dice
        self.durable = None

    def run(self):
        with contextlib.suppress(CommandError, OSError):
            while True:
                self.last += 1
                self.trainer.do(f"fill {self.last}", f"push {self.last} 60")
                if self.durable is None or self.dice.random() < 0.3:
                    self.trainer.do("commit")
                    self.durable = self.last


@pytest.mark.parametrize("survivor", [True, False], ids=["survivor", "no-survivor"])
def test_random_kills_lose_no_durable_version(  # WHOLE
    cluster, catalog, puppet, persist, stall, survivor
):
    dice = random.Random(SEED)
    flags = [*persist, "--keep=1"]
    reader_node, holder = join(
        cluster, catalog.url, "reader", "holder", flags=flags, **stalling_disk(stall)
    )
    last = 0
    for kill in range(KILLS):
        loop = Loop(puppet(holder, rows=ROWS), last, random.Random(dice.random()))
        loop.start()
        eventually(lambda loop=loop: loop.durable)
        time.sleep(dice.uniform(0, 0.1))
        if kill % 2 == 0:  # Commits then run ahead of the disk.
            stall.touch()
            time.sleep(dice.uniform(0, 0.1))
        killed = [holder] if survivor else list(cluster.daemons)
        for daemon in dice.sample(killed, len(killed)):
            daemon.process.kill()
        loop.trainer.kill()
        loop.join()
        stall.unlink(missing_ok=True)

        pulls_first = survivor and kill % 3 == 2
        if not pulls_first:
            restart_together(killed)
        reader = puppet(reader_node, rows=ROWS)
        newest = int(reader.pull(timeout=60))
        assert loop.durable <= newest <= loop.last, f"kill {kill}"
        assert reader.holds(newest), f"kill {kill}"
        if pulls_first:
            restart_together(killed)
        last = loop.last
        for process in (reader, loop.trainer):
            with contextlib.suppress(BrokenPipeError):
                process.end()


def restart_together(daemons):
    for daemon in daemons:
        daemon.relaunch()
    for daemon in daemons:
        daemon.wait_ready()


def test_the_last_durable_version_outlasts_keep(cluster, puppet, persist, stall):
    reader_node = cluster.node("reader", *persist)
    holder = cluster.node("holder", *persist, **stalling_disk(stall))
    trainer, reader = puppet(holder), puppet(reader_node)
    trainer.publish(1)
    stall.touch()
    trainer.do("fill 2", "push 2 60", "fill 3", "push 3 60", "fill 4", "push 4 60")
    eventually(lambda: versions(reader_node) == [1, 3, 4])
    assert reader_node.ctl("ls")["versions"][0]["nodes"] == []  # It takes no memory.
    holder.kill()
    for wanted in (0, 1):
        assert (reader.pull(wanted), reader.holds(1)) == ("1", True)

    stall.unlink()
    holder.restart()
    puppet(holder).publish(5)
    assert versions(reader_node) == [4, 5]


def test_it_is_the_newest_again_if_a_new_run_is_lost_before_it_is_durable(
    cluster, puppet, persist, stall
):
    reader_node = cluster.node("reader", *persist)
    holder = cluster.node("holder", *persist, **stalling_disk(stall))
    puppet(holder, RDMAD_RUN="old").publish(10)
    stall.touch()
    puppet(holder, RDMAD_RUN="new").do("fill 1", "push 1 60")
    eventually(lambda: versions(reader_node) == [10, 1])
    moved_on = puppet(holder)
    assert moved_on.pull() == "1 new"
    holder.kill()
    reader = puppet(reader_node)
    assert (reader.pull(), reader.holds(10)) == ("10 old", True)

    holder.restart()
    with fails("node 'holder', which held it"):  # CURRENT
        moved_on.pull()


def test_a_durable_version_that_makes_room_is_read_from_the_store(cluster, persist):
    room = weights.total_bytes(step(1, 1024)) * 5 // 2
    daemon = cluster.alone("solo", *persist, "--keep=3", "--host-memory", room)
    for version in (1, 2, 3):
        push(daemon, version, hidden=1024)
    assert "evicting version 1" in daemon.log.read_text()
    assert versions(daemon) == [1, 2, 3]
    assert pulled(daemon, "--version=1") == step(1, 1024)


def test_a_commit_that_only_the_dead_knew_of_comes_back_from_the_store(cluster, persist):
    host = cluster.node("host", *persist)
    behind = cluster.node("behind", *persist)
    push(host, 1)
    assert versions(behind) == [1]
    behind.process.send_signal(signal.SIGSTOP)
    for version in (2, 3):  # At most the first is waiting in its socket.
        push(host, version)
    host.kill()
    behind.process.send_signal(signal.SIGCONT)
    host.restart()
    behind.wait_ready()
    assert pulled(behind) == step(3)


def test_rm_of_a_persisted_version_needs_the_store(cluster, persist):
    bare = cluster.node("bare")
    holder = cluster.node("holder", *persist)
    push(holder, 1)
    with fails("is persisted", "no --store", "on a node that can"):
        bare.ctl("rm", "policy")
    assert pulled(bare) == step(1)


DAMAGE = {
    "flipped": lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\xff"),
    "emptied": lambda file: file.write_bytes(b""),
    "deleted": lambda file: file.unlink(),
}


def record_of(store, version):
    (record,) = store.glob(f"*/*/*/version-{version}-*/version.rdmad")
    return record


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_shows_and_keeps_its_number(cluster, persist, store, damage, model_file):
    daemon = cluster.alone("solo", *persist)
    for version in (1, 2):
        push(daemon, version)
    record = record_of(store, 2)
    DAMAGE[damage](record)
    daemon.restart()

    (finding,) = daemon.ctl("status")["store_findings"]
    assert (finding["code"], str(record) in finding["message"]) == ("store-damaged", True)
    (listed,) = daemon.ctl("ls")["unreadable"]
    assert (listed["version"], listed["folder"]) == (2, str(record.parent))
    for command in ("status", "ls"):
        assert "[store-damaged]" in run("rdmactl", command, "--socket", daemon.socket)[1]

    report = daemon.ctl("pull", "policy", cluster.folder / "out")
    assert (report["version"], report["passed_over"]) == (1, [2])
    with fails("version 2 is in the store, but cannot be read"):
        pulled(daemon, "--version=2")
    assert daemon.ctl("push", "policy", model_file)["version"] == 3

    daemon.ctl("rm", "policy", "--version=2")
    assert entries(store) == ["version-1", "version-3"]
    assert daemon.ctl("status")["store_findings"] == daemon.ctl("ls")["unreadable"] == []


def test_a_model_whose_only_record_is_damaged_is_not_begun_afresh(
    cluster, persist, store, model_file
):
    daemon = cluster.alone("solo", *persist)
    daemon.ctl("push", "org/é", model_file, "--version=7")
    DAMAGE["emptied"](record_of(store, 7))
    daemon.restart()
    assert [(v["model"], v["version"]) for v in daemon.ctl("ls")["unreadable"]] == [("org/é", 7)]
    with fails("version 7 is in the store, but cannot be read"):
        pulled(daemon, "--timeout=0.2", name="org/é")
    with fails("a version 7 that cannot be read"):
        daemon.ctl("push", "org/é", model_file, "--version=7", "--run=maybe-its-own")
    assert daemon.ctl("push", "org/é", model_file, "--version=7")["run"] == "@2"


def test_a_damaged_version_of_a_later_run_is_kept_and_reported(cluster, persist, store):
    daemon = cluster.alone("solo", *persist)
    for version in (9, 10, 1):
        push(daemon, version)
        time.sleep(0.02)  # Files' dates are coarse.
    DAMAGE["flipped"](record_of(store, 1))
    daemon.restart()
    report = daemon.ctl("pull", "policy", cluster.folder / "out")
    assert (report["version"], report["passed_over"]) == (10, [1])
    push(daemon, 11)
    assert daemon.ctl("pull", "policy", cluster.folder / "out")["passed_over"] == []
    assert entries(store) == ["version-1", "version-10", "version-11"]


def test_damage_shows_without_a_restart_and_a_mended_record_is_taken_back(cluster, persist, store):
    daemon = cluster.alone("solo", *persist)
    for version in (1, 2):
        push(daemon, version)
    record = record_of(store, 2)
    saved = shutil.copy(record, cluster.folder)
    DAMAGE["flipped"](record)
    assert len(daemon.ctl("ls")["unreadable"]) == len(daemon.ctl("status")["store_findings"]) == 1
    daemon.restart()
    assert versions(daemon) == [1]
    shutil.copy(saved, record)
    eventually(lambda: versions(daemon) == [1, 2])
    assert (pulled(daemon), daemon.ctl("status")["store_findings"]) == (step(2), [])
