"""Real daemons on this machine, talking to each other over loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("RDMAD_TEST_BIN", ROOT / "build" / "bin"))

Argument = str | int | Path


class CommandError(Exception):
    """A program failed. The message is what it said."""


def clean_environment(**extra: str) -> dict[str, str]:
    """Returns the environment less the user's own RDMAD_* settings."""
    settings = ("RDMAD_", "NCCL_IB_", "NCCL_CONF_FILE")
    return {k: v for k, v in os.environ.items() if not k.startswith(settings)} | extra


def start(program: str, *arguments: Argument, **variables: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [BIN / program, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=clean_environment(**variables),
    )


def finish(process: "subprocess.Popen[str]") -> Any:
    """Waits for a program that prints JSON, and returns that."""
    output, errors = process.communicate()
    if process.returncode != 0:
        raise CommandError(errors.strip() or output)
    return json.loads(output)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A TCP port, on every address, that the kernel gives to nobody else until the block ends.

    It is bound, and never listened on. So it refuses connections, until a server binds it too
    with SO_REUSEADDR, as servers do. That server may stop and start any number of times.
    """
    dual_stack = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if dual_stack else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if dual_stack:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


class Daemon:
    def __init__(
        self,
        folder: Path,
        name: str,
        flags: list[str],
        launcher: Sequence[str] = (),
        **variables: str,
    ) -> None:
        self.name = name
        self.socket = folder / f"{name}.sock"
        self.log = folder / f"{name}.log"
        self.flags = flags
        self.launcher = (
            launcher  # A command, such as prlimit, that runs the daemon in its own place.
        )
        self.variables = variables
        self.address = ""
        self.process = self._spawn()

    def _spawn(self) -> "subprocess.Popen[bytes]":
        command = [str(BIN / "rdmad"), f"--socket={self.socket}", f"--node-name={self.name}"]
        command.append("--drain-seconds=0")  # Unless the flags say otherwise.
        with self.log.open("a") as log:
            environment = clean_environment(**self.variables)
            return subprocess.Popen(
                [*self.launcher, *command, *self.flags], stderr=log, env=environment
            )

    def wait_ready(self) -> None:
        try:
            self.address = self.ctl("status", "--wait", 30)["address"]
        except CommandError as error:
            raise CommandError(f"{error}\n{self.log.read_text()}") from None

    def restart(self) -> None:
        self.relaunch()
        self.wait_ready()

    def relaunch(self) -> None:
        """Kills the daemon if it still runs, and starts another in its place."""
        self.kill()
        self.process = self._spawn()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.kill()

    def start_ctl(self, *arguments: Argument, **variables: str) -> "subprocess.Popen[str]":
        return start("rdmactl", *arguments, "--socket", self.socket, "--json", **variables)

    def ctl(self, *arguments: Argument, **variables: str) -> Any:
        return finish(self.start_ctl(*arguments, **variables))

    def bytes_sent(self) -> int:
        """Readers count this, and tell it as they finish. So it waits until none is left."""
        deadline = time.monotonic() + 30
        while True:
            status = self.ctl("status")
            if all(transfer["kind"] != "serve" for transfer in status.get("transfers", [])):
                return int(status["bytes_sent"])
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} is still being read from")
            time.sleep(0.01)

    def ctl_ranks(self, count: int, *arguments: Argument) -> list[Any]:
        """Runs a push or a pull as `count` processes at once, each with its --shard."""
        ranks = [self.start_ctl(*arguments, "--shard", f"{r}/{count}") for r in range(count)]
        try:
            return [finish(rank) for rank in ranks]
        finally:
            for rank in ranks:
                with rank:
                    rank.kill()


class Cluster:
    """The daemons of one test or demo. The first that has peers hosts the catalog."""

    def __init__(self) -> None:
        # A socket's path must be short, so this is not under whatever TMPDIR names.
        self._folder = tempfile.TemporaryDirectory(prefix="rdmad-", dir="/tmp")
        self.folder = Path(self._folder.name)
        self.daemons: list[Daemon] = []
        self._ports = contextlib.ExitStack()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in self.daemons:
            daemon.stop()
        self._ports.close()
        self._folder.cleanup()

    def reserve_port(self) -> int:
        """A `reserved_port` for as long as the cluster lasts."""
        return self._ports.enter_context(reserved_port())

    def launch(
        self, name: str, *flags: Argument, launcher: Sequence[str] = (), **variables: str
    ) -> Daemon:
        """Starts a daemon with these flags, and does not wait for it.

        Port 0 in --listen becomes a reserved one, so that the daemon keeps it across restarts.
        """
        words = [str(flag) for flag in flags]
        for index, word in enumerate(words):
            is_listen = word.startswith("--listen=") or words[index - 1 : index] == ["--listen"]
            if is_listen:
                words[index] = re.sub(":0$", lambda _: f":{self.reserve_port()}", word)
        self.daemons.append(Daemon(self.folder, name, words, launcher, **variables))
        return self.daemons[-1]

    def alone(self, name: str, *flags: Argument, **variables: str) -> Daemon:
        daemon = self.launch(name, *flags, **variables)
        daemon.wait_ready()
        return daemon

    def node(self, name: str, *flags: Argument, **variables: str) -> Daemon:
        join = [f"--join={daemon.address}" for daemon in self.daemons if daemon.address][:1]
        return self.alone(name, "--listen", "127.0.0.1:0", *join, *flags, **variables)
