"""When the daemon hears of an install, and what that costs a server's pause."""

import asyncio
import contextlib
import os
import select
import signal
import socket
import threading

import pytest
import torch

import rdmad
from tests.python.helpers import commit, raises
from tests.python.models import Net, computes_as
from tests.system.helpers import eventually

# From RFC 9113.
PREFACE_BYTES, FRAME_HEADER_BYTES = 24, 9
HEADERS, RST_STREAM = 1, 3


class Tap:
    """Stands between one client and its daemon, and counts the client's HTTP/2 frames."""

    def __init__(self, daemon, path):
        self._sent = b""
        path.with_name(f"{path.name}.fd").symlink_to(f"{daemon.socket}.fd")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(path))
            listener.listen()
            self.client = rdmad.connect(path)
            self._near, self._far = listener.accept()[0], socket.socket(socket.AF_UNIX)
        self._far.connect(str(daemon.socket))
        self._thread = threading.Thread(target=self._forward)
        self._thread.start()

    def count(self, kind):
        sent, at, kinds = self._sent, PREFACE_BYTES, []
        while at + FRAME_HEADER_BYTES <= len(sent):
            kinds.append(sent[at + 3])
            at += FRAME_HEADER_BYTES + int.from_bytes(sent[at : at + 3], "big")
        return kinds.count(kind)

    def close(self):
        self.client.close()
        self._near.shutdown(socket.SHUT_RD)
        self._thread.join()
        self._near.close()
        self._far.close()

    def _forward(self):
        with contextlib.suppress(ConnectionError):
            while True:
                ready = select.select([self._near, self._far], [], [])[0][0]
                if not (chunk := ready.recv(1 << 16)):
                    return
                if ready is self._near:
                    self._sent += chunk
                (self._far if ready is self._near else self._near).sendall(chunk)


@pytest.fixture
def tap(daemon, tmp_path_factory):
    with contextlib.closing(Tap(daemon, tmp_path_factory.mktemp("tap") / "s")) as made:
        yield made


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)  # Until then it may still answer.
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_a_stalled_daemon_holds_up_no_install_and_hears_later(daemon, client, tap):  # CURRENT
    commit(client, Net(1), version=1)
    commit(client, Net(2), version=2)
    server = Net(0)
    with tap.client.stage("m", server, version=1) as first, tap.client.stage("m", server) as second:
        first.wait(), second.wait()
        with stopped(daemon):
            first.install(), second.install()
            assert computes_as(server, Net(2))
            assert tap.count(RST_STREAM) == 0  # No call was waited for until it timed out.
        client.wait_installed("m", 2, timeout=30)
    assert [reader.version for reader in client.readers("m")] == [2]


def test_news_that_timed_out_is_sent_again_while_the_stage_is_open(daemon, client, tap):  # CURRENT
    commit(client, Net(1), version=1)
    with tap.client.stage("m", Net(0)) as staged:
        staged.wait()
        calls = tap.count(HEADERS)
        with stopped(daemon):
            staged.install()
            eventually(lambda: tap.count(HEADERS) == calls + 2)
        client.wait_installed("m", 1, timeout=30)


def test_an_install_that_ends_its_lease_makes_one_call(client, tap):  # CURRENT
    commit(client, Net(1), version=1)
    server = Net(0)
    updates = tap.client.subscribe("m", server)
    update = updates.wait(30)
    calls = tap.count(HEADERS)
    update.install()
    assert tap.count(HEADERS) == calls + 1
    assert computes_as(server, Net(1))
    client.wait_installed("m", 1, timeout=30)


def test_views_count_once_they_are_gone_and_delay_no_install(client, tap):  # CURRENT
    commit(client, Net(1), version=1)
    with tap.client.subscribe("m", Net(0)) as updates:
        views = updates.wait(30).tensors()
        with raises(rdmad.DeadlineExceededError):
            client.wait_installed("m", 1, timeout=0.2)
        del views
        client.wait_installed("m", 1, timeout=30)

        commit(client, Net(2), version=2)
        update = updates.wait(30)
        views = update.tensors()
        update.install()
        client.wait_installed("m", 2, timeout=30)
        del views


def pull(reader, server):
    reader.pull("m", server)


def pull_async(reader, server):
    asyncio.run(reader.pull_async("m", server))


def stage(reader, server):
    with reader.stage("m", server) as staged:
        staged.install()


def subscribe(reader, server):
    with reader.subscribe("m", server) as updates, updates.wait(30) as staged:
        staged.install()


def fail(*_):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("update", [pull, pull_async, stage, subscribe])
def test_an_install_that_is_rolled_back_does_not_count(daemon, client, update):  # CURRENT
    server = Net(0)
    with rdmad.connect(daemon.socket) as reader:
        commit(client, Net(1), version=1)
        reader.pull("m", server)
        commit(client, Net(2), version=2)
        hook = server.register_load_state_dict_post_hook(fail)
        with hook, raises(rdmad.InvalidArgumentError, "keeps its old weights"):
            update(reader, server)
        assert computes_as(server, Net(1))
        with raises(rdmad.DeadlineExceededError, "serves version 1"):
            client.wait_installed("m", 2, timeout=0.3)
        update(reader, server)
        assert computes_as(server, Net(2))
        client.wait_installed("m", 2, timeout=30)


def test_nor_does_the_client_remember_it(daemon, client, program):  # CURRENT
    """It would wait for the next run, taking the lower number for one that it has passed."""
    trainer, server = program(daemon), torch.nn.Module()
    server.register_buffer("w", torch.zeros(2, 4, dtype=torch.float64))
    trainer("push(1, 1)"), trainer("push(2, 2)")
    with server.register_load_state_dict_post_hook(fail), raises(rdmad.InvalidArgumentError):
        client.pull("m", server, version=2)
    trainer.end()
    assert client.pull("m", server, version=1, timeout=10).version == 1
