"""Real processes die and stop, and real bytes are damaged."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.system.helpers import Tap, eventually, fails, pulled, run

BIG = 64_000  # Rows: 64 MB, so that a transfer has a middle.


@pytest.fixture
def tapped(cluster):
    """A reader's node, and a tap on the trainer's with the route between them proved."""
    reader = cluster.node("reader", "--transports=tcp")
    tap = Tap(cluster, "trainer")
    assert eventually(lambda: reader.ctl("peers")["peers"])[0]["transport"] == "tcp"
    yield reader, tap
    tap.close()


def versions(daemon):
    return [(entry["run"], entry["version"]) for entry in daemon.ctl("ls")["versions"]]


def used_bytes(daemon):
    return daemon.ctl("status")["memory"]["used_bytes"]


def test_a_trainer_killed_mid_push_commits_nothing(pair, puppet):  # WHOLE, ALONE
    reader_node, trainer_node = pair
    puppet(trainer_node).publish(1)
    baseline = used_bytes(trainer_node)
    survivor, victim = puppet(reader_node, rank=0, world=2), puppet(trainer_node, rank=1, world=2)
    survivor.do("fill 2", "push 2 60")
    victim.do("fill 2")
    victim.freeze_during("push 2 60")
    victim.kill()

    with fails("version 2", "rank 1", f"pid {victim.process.pid}", "died"):
        survivor.do("commit")
    assert versions(reader_node) == [("", 1)]
    eventually(lambda: used_bytes(trainer_node) == baseline and used_bytes(reader_node) == 0)
    reader = puppet(reader_node)
    assert reader.pull() == "1"
    assert reader.holds(1)


def test_a_forked_child_does_not_keep_its_dead_parents_push_alive(daemon, puppet):
    trainer = puppet(daemon, world=2)
    trainer.do("push 1 60", "fork")
    (child,) = (
        Path(f"/proc/{trainer.process.pid}/task/{trainer.process.pid}/children").read_text().split()
    )
    assert "rdmad-segment" not in Path(f"/proc/{child}/maps").read_text()
    assert used_bytes(daemon) > 0
    trainer.kill()
    eventually(lambda: used_bytes(daemon) == 0, seconds=10)
    os.kill(int(child), 0)  # It still lives.


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_losing_the_holder_mid_pull_is_a_named_error_and_writes_nothing(tapped, puppet, blow):
    reader_node, tap = tapped  # WHOLE, BOUNDED
    puppet(tap.daemon, rows=BIG).publish(1)
    reader = puppet(reader_node, rows=BIG)
    tap.arm(pause_after=12_000_000)
    started = time.monotonic()
    reader.do("stage 1 5")
    assert tap.paused.wait(30)
    tap.daemon.process.send_signal(blow)
    if blow == signal.SIGKILL:
        tap.daemon.kill()
    tap.flow.set()

    with fails("version 1 of model 'policy'", "node 'trainer'"):
        reader.do("install")
    assert time.monotonic() - started < 5 + 3  # The deadline, and slack for a busy machine.
    assert reader.holds(0)
    assert reader_node.ctl("status")["bytes_received"] > 0

    if blow == signal.SIGSTOP:
        tap.daemon.process.send_signal(signal.SIGCONT)
        eventually(lambda: reader_node.ctl("ls")["versions"][0]["nodes"])
        reader.pull(1)
        assert reader.holds(1)
    else:
        eventually(lambda: used_bytes(reader_node) == 0)


def test_a_killed_readers_leases_are_freed(tapped, puppet):  # BOUNDED
    reader_node, tap = tapped
    puppet(tap.daemon, rows=BIG).publish(1)
    near, far = puppet(tap.daemon, rows=BIG), puppet(reader_node, rows=BIG)
    tap.arm(pause_after=1_000_000)
    near.do("stage 1 60", "wait")
    far.do("stage 1 60")
    assert tap.paused.wait(30)
    tap.daemon.ctl("rm", "policy")
    holders = {lease["holder"] for lease in tap.daemon.ctl("status")["leases"]}
    assert holders == {f"pid {near.process.pid}", "node 'reader'"}
    assert used_bytes(tap.daemon) > 0

    near.kill()
    far.kill()
    tap.flow.set()  # Reads that were under way must drain first.
    eventually(lambda: used_bytes(tap.daemon) == used_bytes(reader_node) == 0, seconds=8)
    assert tap.daemon.ctl("status")["leases"] == reader_node.ctl("status")["leases"] == []


@pytest.mark.parametrize("same_node", [True, False], ids=["same-node", "two-nodes"])
def test_a_reader_stopped_mid_install_resumes_to_the_right_weights(pair, puppet, same_node):
    node = pair[1] if same_node else pair[0]  # PINNED
    trainer, stopped, other = puppet(pair[1]), puppet(node, 1, 2, cut=1), puppet(node, 1, 2, cut=1)
    trainer.publish(1)
    stopped.do("stage 1 2", "wait")
    stopped.freeze_during("install")

    for version in range(2, 9):  # Every segment that can be reused is, several times.
        trainer.publish(version)
        other.pull(version)
    overdue = eventually(lambda: [x for x in node.ctl("status")["leases"] if x["overdue"]])
    assert [lease["holder"] for lease in overdue] == [f"pid {stopped.process.pid}"]

    assert stopped.resume() == "1"
    assert stopped.holds(1)


def test_an_install_outlives_its_daemon(daemon, puppet):  # WHOLE
    puppet(daemon).publish(1)
    reader = puppet(daemon)
    reader.do("stage 1 30", "wait")
    reader.freeze_during("install")
    assert daemon.stop() == 0
    assert reader.resume() == "1"
    assert reader.holds(1)


def test_a_restarted_trainer_repeats_numbers_and_fences_its_old_self(pair, puppet):
    reader_node, trainer_node = pair
    old, reader = puppet(trainer_node, RDMAD_RUN="first"), puppet(reader_node)
    for version in (1, 2, 3):
        old.publish(version)
    assert reader.pull(2) == "2 first"
    old.do("fill 4")
    old.freeze_during("push 4 60")

    with fails("another job", f"pid {old.process.pid}", "RDMAD_RUN"):
        puppet(trainer_node, RDMAD_RUN="first").publish(2)
    puppet(trainer_node, RDMAD_RUN="second").publish(2, step=102)
    old.resume()
    with fails("run 'first' is fenced", "'second'"):
        old.do("commit")
    with fails("fenced"):
        old.publish(5)

    assert versions(reader_node) == [("second", 2)]
    assert reader.pull(2) == "2 second"
    assert reader.holds(102)


def test_the_newest_can_be_pulled_while_a_new_run_has_yet_to_commit(
    daemon, puppet, model, model_file
):
    daemon.ctl("push", "policy", model_file, "--run=first")
    puppet(daemon, world=2, RDMAD_RUN="second").do("push 1 60")
    assert pulled(daemon, "--timeout=20") == model


def test_a_flipped_bit_is_fetched_again(tapped, puppet):  # CHECKED
    reader_node, tap = tapped
    puppet(tap.daemon).publish(1)
    reader = puppet(reader_node)
    tap.arm(flips=1)
    reader.pull(1)
    assert reader.holds(1)
    assert tap.flipped == reader_node.ctl("status")["checksum_failures"] == 1


def test_bits_that_always_flip_are_never_installed(tapped, puppet):  # CHECKED, WHOLE
    reader_node, tap = tapped
    puppet(tap.daemon).publish(1)
    reader = puppet(reader_node)
    tap.arm(flips=10**9)
    with fails("node 'trainer'", "checksum"):
        reader.pull(1)
    assert reader.holds(0)


def test_clients_reconnect_to_restarted_daemons(pair, puppet):
    trainer, reader = puppet(pair[1]), puppet(pair[0], 1, 2, cut=1)
    for version, restarted in enumerate([None, pair[1], pair[0], pair[1]], start=1):
        if restarted:
            restarted.restart()
        trainer.do(f"fill {version}", f"push {version} 30")  # Nobody waits for the commit.
        assert reader.pull(version) == str(version)
        assert reader.holds(version)


def test_a_wait_ends_when_its_daemon_dies(daemon, puppet):  # BOUNDED
    reader = puppet(daemon)
    reader.do("stage 1 1000")
    reader.send("wait")
    daemon.kill()
    with fails("lost the connection"):
        reader.answer()


def test_a_stopped_daemon_is_an_error_not_a_hang(daemon):  # BOUNDED
    daemon.process.send_signal(signal.SIGSTOP)
    with fails("did not answer"):
        daemon.ctl("status")


def test_versions_survive_a_restart_of_the_catalogs_host(pair, model, model_file):
    host, trainer = pair
    trainer.ctl("push", "policy", model_file, "--version", 7)
    host.restart()
    assert pulled(host, "--version", 7) == model


def test_a_seed_replays_in_another_process():
    def traces():
        status, output, _ = run("storm", 3)
        assert status == 0
        return output

    first = traces()
    assert "trace" in first
    assert traces() == first
