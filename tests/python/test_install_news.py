"""When the daemon hears of an install, and what that costs a server's pause."""

import contextlib
import os
import select
import signal
import socket
import threading

import pytest

import rdmad
from tests.python.helpers import commit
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
