import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest

from tools import weights
from tools.cluster import CommandError, start


def unless_sanitized(why):
    return pytest.mark.skipif("TSAN_OPTIONS" in os.environ, reason=f"a sanitizer {why}")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def fails(*phrases):
    with pytest.raises(CommandError) as caught:
        yield
    for phrase in phrases:
        assert phrase in str(caught.value)


def run(program, *arguments, **variables):
    """Returns the exit status, the output and the errors."""
    process = start(program, *arguments, **variables)
    output, errors = process.communicate()
    return process.returncode, output, errors


def pulled(daemon, *flags, name="policy"):
    return weights.load(
        Path(daemon.ctl("pull", name, daemon.socket.parent / "out", *flags)["file"])
    )


def waits_for(daemon, phrase):
    """Returns once `rdmactl status` says that."""
    said = set()

    def says_it():
        said.add(run("rdmactl", "status", "--socket", daemon.socket)[1])
        return any(phrase in text for text in said)

    try:
        eventually(says_it, 15)
    except AssertionError:
        pytest.fail(f"{phrase!r} is in none of {said}")


def logs(daemon, phrase, times=1):
    eventually(lambda: daemon.log.read_text().count(phrase) >= times, 15)


class Puppet:
    """A process that uses the C++ client. tests/support/puppet.cc lists its commands."""

    def __init__(self, daemon, rank=0, world=1, cut=0, rows=4000, **variables):
        self.process = start("puppet", RDMAD_SOCKET=str(daemon.socket), **variables)
        self.do(f"weights {rows} {rank} {world} {cut}", "fill 0")

    def send(self, command):
        print(command, file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        if not line.startswith("ok"):
            raise CommandError(line or self.process.stderr.read())
        return line[2:].strip()

    def do(self, *commands):
        for command in commands:
            self.send(command)
            result = self.answer()
        return result

    def publish(self, version, step=None):
        self.do(f"fill {step or version}", f"push {version} 30", "commit")

    def pull(self, version=0, timeout=30):
        self.do(f"stage {version} {timeout}")
        installed = self.do("install")
        self.do("release")
        return installed

    def holds(self, step):
        return self.do(f"holds {step}") == "yes"

    def freeze_during(self, command):
        """Returns once the process has stopped in the middle of that command's copy."""
        self.do("trap")
        self.send(command)
        assert os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1])

    def resume(self):
        self.process.send_signal(signal.SIGCONT)
        return self.answer()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def end(self):
        with self.process:
            self.process.kill()


class Tap:
    """A node whose peers reach it only through a relay that can hold up or damage its weights."""

    def __init__(self, cluster, name, *flags):
        control_port, data_port = cluster.reserve_port(), cluster.reserve_port()
        self.flips_left = 0
        self.flipped = 0
        self.pause_after = float("inf")
        self.paused = threading.Event()
        self.flow = threading.Event()
        self._carried = 0
        self._lock = threading.Lock()
        self._listeners = [
            socket.create_server(("127.0.0.2", p)) for p in (control_port, data_port)
        ]
        for listener, tamper in zip(self._listeners, (bytes, self._tamper), strict=True):
            threading.Thread(target=self._accept, args=(listener, tamper), daemon=True).start()
        self.daemon = cluster.node(
            name,
            *["--listen", f"127.0.0.1:{control_port}", "--data-port", data_port],
            *["--advertise", "127.0.0.2", "--transports", "tcp", *flags],
        )

    def arm(self, flips=0, pause_after=float("inf")):
        self._carried, self.flips_left, self.pause_after = 0, flips, pause_after

    def close_data_port(self):
        self._close_last_listener()

    def close(self):
        self.flow.set()
        while self._listeners:
            self._close_last_listener()

    def _close_last_listener(self):
        with self._listeners.pop() as listener:
            listener.shutdown(socket.SHUT_RDWR)

    def _tamper(self, chunk):
        with self._lock:
            self._carried += len(chunk)
            if self.flips_left and len(chunk) > 40_000:  # Larger than a probe.
                self.flips_left -= 1
                self.flipped += 1
                chunk[len(chunk) // 2] ^= 0x10
        if self._carried > self.pause_after:
            self.paused.set()
            self.flow.wait()
        return chunk

    def _accept(self, listener, tamper):
        with contextlib.suppress(OSError):
            address = ("127.0.0.1", listener.getsockname()[1])
            while True:
                near = listener.accept()[0]  # Nothing may fail before its thread owns it.
                threading.Thread(
                    target=self._relay, args=(near, address, tamper), daemon=True
                ).start()

    def _relay(self, near, address, tamper):
        with contextlib.suppress(OSError), near, socket.create_connection(address) as far:
            back = threading.Thread(target=self._pump, args=(far, near, tamper), daemon=True)
            back.start()
            self._pump(near, far, bytes)
            back.join()

    @staticmethod
    def _pump(source, target, tamper):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 20):
                target.sendall(tamper(bytearray(chunk)))
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
