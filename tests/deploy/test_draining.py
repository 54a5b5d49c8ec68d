"""Stopping gently, and what the service manager is told."""

import contextlib
import signal
import socket
import subprocess

import numpy as np
import pytest

import rdmad
from tests.deploy.helpers import get, watched
from tests.system.helpers import Tap, eventually, fails, logs, pulled

ROWS = 20_000


@pytest.fixture
def held_up(cluster, puppet):
    """A holder that has had SIGTERM, with a reader in mid-pull."""
    sink = cluster.node("reader", "--transports=tcp")
    tap = Tap(cluster, "trainer", "--drain-seconds=600")
    trainer, reader = puppet(tap.daemon, rows=ROWS), puppet(sink, rows=ROWS)
    trainer.publish(1)
    tap.arm(pause_after=1_000_000)
    reader.do("stage 1 60")
    assert tap.paused.wait(30)
    tap.daemon.process.terminate()
    logs(tap.daemon, "serve of version 1 of model 'policy' for node 'reader'")
    yield tap, trainer, reader
    tap.close()


def test_a_reader_finishes_and_new_work_is_refused(cluster, held_up, puppet):
    tap, trainer, reader = held_up
    with fails("it is stopping"):
        tap.daemon.ctl("status")
    with fails("is stopping, and takes no new work"):
        trainer.publish(2)
    for node in (tap.daemon, cluster.node("late", "--transports=tcp")):
        with fails("'trainer' is stopping"):
            puppet(node, rows=ROWS, cut=1, world=2).pull(1, timeout=4)
    tap.flow.set()
    reader.do("install")
    assert reader.holds(1)
    assert tap.daemon.process.wait(30) == 0
    assert "cutting short" not in tap.daemon.log.read_text()


def test_a_second_signal_stops_it_at_once(held_up):
    daemon = held_up[0].daemon
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.process.wait(30) == 0
    assert "cutting short" in daemon.log.read_text()


def test_a_local_reader_may_install_what_it_has_staged(cluster, puppet):
    daemon = watched(cluster, "solo", "--drain-seconds=600")
    puppet(daemon).publish(1)
    reader, waiting = puppet(daemon), puppet(daemon)
    waiting.do("stage 2 600")  # It has nothing to finish.
    reader.do("stage 1 30")
    eventually(lambda: daemon.ctl("status")["leases"])
    daemon.process.terminate()
    eventually(lambda: get(daemon.metrics, "/readyz")[0] == 503)
    assert get(daemon.metrics, "/healthz")[0] == 200
    reader.do("install", "release")
    assert reader.holds(1)
    assert daemon.process.wait(30) == 0


def test_a_subscriber_may_take_what_was_on_its_way(cluster):
    tap = Tap(cluster, "trainer")
    sink = cluster.node("reader", "--transports=tcp", "--drain-seconds=600")
    into = {"w": np.zeros(1_000_000)}
    with (
        contextlib.closing(tap),
        rdmad.connect(tap.daemon.socket) as trainer,
        rdmad.connect(sink.socket) as reader,
        reader.subscribe("policy", into) as updates,
    ):
        tap.arm(pause_after=1_000_000)
        trainer.push("policy", {"w": np.ones(1_000_000)})
        assert tap.paused.wait(30)
        sink.process.terminate()
        logs(sink, "draining")
        tap.flow.set()
        with pytest.raises(subprocess.TimeoutExpired):
            sink.process.wait(1)
        updates.wait(30).install()
        assert sink.process.wait(30) == 0
    assert into["w"].all()


def test_a_late_reader_turns_to_the_store(cluster, puppet, model, model_file, tmp_path):
    (tmp_path / "store").mkdir()
    flags = ["--store", tmp_path / "store", "--persist", "--drain-seconds=600"]
    sink, source = (cluster.node(name, *flags) for name in ("reader", "trainer"))
    source.ctl("push", "policy", model_file)
    busy = puppet(source, RDMAD_NAMESPACE="other")
    busy.publish(1)
    busy.do("stage 1 30", "wait")
    source.process.terminate()
    logs(source, "draining")
    assert pulled(sink) == model
    assert source.process.poll() is None


def test_the_deadline_ends_it(cluster, puppet):  # BOUNDED
    daemon = cluster.alone("solo", "--drain-seconds=1")
    puppet(daemon).publish(1)
    reader = puppet(daemon)
    reader.do("stage 1 30", "wait")
    assert daemon.stop() == 0
    assert f"cutting short: pull of version 1 of model 'policy' for pid {reader.process.pid}" in (
        daemon.log.read_text()
    )


@pytest.mark.parametrize("prefix", ["", "@"])
def test_the_service_manager_hears_of_each_state(cluster, prefix):
    name = f"{prefix}{cluster.folder}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name.replace("@", "\0"))
        manager.settimeout(30)
        daemon = cluster.alone("solo", NOTIFY_SOCKET=name, WATCHDOG_USEC="400000")
        assert manager.recv(4096).startswith(b"READY=1\n")
        eventually(lambda: manager.recv(4096) == b"WATCHDOG=1\nSTATUS=ready")
        daemon.process.terminate()
        eventually(lambda: manager.recv(4096).startswith(b"STOPPING=1\n"))
    assert daemon.process.wait(30) == 0
