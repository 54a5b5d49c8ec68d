"""A private daemon, for a first try, a test or a job on one machine."""

import atexit
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from rdmad._client import Client, connect
from rdmad._errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from rdmad._launch.folders import SOCKET_VARIABLE
from rdmad._programs import PROGRAMS

_START_SECONDS = 60
_STOP_SECONDS = 20
_EXIT_USAGE = 2
_LOG_TAIL = 2000

# The daemons that are in a `with` block, outermost first, each with RDMAD_SOCKET's earlier value.
_entered: list[tuple["Daemon", str | None]] = []


def start(**settings: object) -> "Daemon":
    """Starts a daemon, and returns once it is ready.

    Inside its `with` block, `rdmad.connect()` reaches it, in this process and in those that it
    starts. It stops at the end of the block, or when this process ends, however that happens.
    For a job of several nodes or ranks, use `start_job`.

    Args:
        settings: The daemon's flags, with underscores: `host_memory="8GiB"`, `listen=…`, `join=…`.
            Here `drain_seconds` is 0 unless it is given.
    """
    return Daemon(settings)


class Daemon:
    """What `start` returns.

    Attributes:
        socket: Where clients connect.
        address: Where other daemons join it. Empty unless it was given `listen`.
        log: The file that it logs to, for as long as it runs.
    """

    def __init__(self, settings: dict[str, object]) -> None:
        # A socket's path must be short, so this is not under whatever TMPDIR names.
        folder = Path(tempfile.mkdtemp(prefix="rdmad-", dir="/tmp"))
        defaults = {"socket": folder / "rdmad.sock", "node_name": folder.name, "drain_seconds": 0}
        chosen = {**defaults, **spell(settings)}
        self.socket = str(chosen["socket"])
        self.log = folder / "rdmad.log"
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RDMAD_")}
        self._process = DaemonProcess(spell(chosen), environment, self.log)
        self._owner = os.getpid()
        self._drain_seconds = 0
        self._stopped = False
        atexit.register(self.stop)  # This also keeps it running when nothing refers to it.
        try:
            self.address = self._process.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        self._drain_seconds = int(str(chosen["drain_seconds"]))  # The daemon has checked it.

    def __enter__(self) -> "Daemon":
        _entered.append((self, os.environ.get(SOCKET_VARIABLE)))
        os.environ[SOCKET_VARIABLE] = self.socket
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def connect(self, *, namespace: str | None = None) -> Client:
        return connect(self.socket, namespace=namespace)

    def stop(self) -> None:
        """Stops the daemon, and so loses the weights that it holds."""
        atexit.unregister(self.stop)
        self._stopped = True
        if os.getpid() == self._owner:  # Or else a forked child is leaving.
            self._process.stop(self._drain_seconds)
            shutil.rmtree(self.log.parent, ignore_errors=True)
        while _entered and _entered[-1][0]._stopped:
            restore_socket_variable(_entered.pop()[1])


class DaemonProcess:
    """The program `rdmad`, as a child that stops by itself if this process ends."""

    def __init__(
        self, settings: Mapping[str, str], environment: Mapping[str, str], log: Path
    ) -> None:
        """`settings` must include `socket`."""
        self._socket = settings["socket"]
        self._log = log
        chosen = {**settings, "exit_with": str(os.getpid())}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items()]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [PROGRAMS / "rdmad", *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the program, which may well go on.
            )

    def exit_status(self) -> int | None:
        """None while the daemon runs. A negative status is the signal that ended it."""
        return self._process.poll()

    def wait_until_ready(self) -> str:
        """Returns the address at which other daemons can join this one."""
        # A Client cannot ask for the daemon's address, so rdmactl does.
        ask = [f"{PROGRAMS}/rdmactl", "status", "--json", "--wait=0.2", "--socket", self._socket]
        deadline = time.monotonic() + _START_SECONDS
        while True:
            status = subprocess.run(ask, capture_output=True, encoding="utf-8", check=False)
            if self.exit_status() is not None:
                said = self._log.read_text(errors="replace")[-_LOG_TAIL:].strip()
                is_usage = self.exit_status() == _EXIT_USAGE
                kind = InvalidArgumentError if is_usage else UnavailableError
                raise kind(f"the daemon did not start: {said}")
            if status.returncode == 0:
                return str(json.loads(status.stdout)["address"])
            if time.monotonic() > deadline:
                raise DeadlineExceededError(
                    f"the daemon was not ready within {_START_SECONDS} s: "
                    f"{(status.stderr or status.stdout).strip()}"
                )

    def stop(self, drain_seconds: float = 0) -> None:
        """Returns once the daemon has exited."""
        self._process.terminate()
        try:
            self._process.wait(drain_seconds + _STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def spell(settings: Mapping[str, object]) -> dict[str, str]:
    """Writes each value as the daemon's flags take it, and drops those that are None."""
    return {name: _spell(value) for name, value in settings.items() if value is not None}


def _spell(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def restore_socket_variable(earlier: str | None) -> None:
    if earlier is None:
        os.environ.pop(SOCKET_VARIABLE, None)
    else:
        os.environ[SOCKET_VARIABLE] = earlier
