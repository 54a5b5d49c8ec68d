"""A private daemon, for a first try, a test or a job on one machine."""

import atexit
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from rdmad._client import Client, connect
from rdmad._errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from rdmad._programs import PROGRAMS

_SOCKET_VARIABLE = "RDMAD_SOCKET"
_START_SECONDS = 60
_STOP_SECONDS = 20
_EXIT_USAGE = 2
_LOG_TAIL = 2000

# Those in a `with` block, outermost first, each with what the variable was before it.
_entered: list[tuple["Daemon", str | None]] = []


def start(**settings: object) -> "Daemon":
    """Starts a daemon, and returns once it is ready.

    Inside its `with` block, `rdmad.connect()` reaches it, in this process and in those that it
    starts. It stops at the end of the block, or when this process ends, however that happens.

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
        given = {name: value for name, value in settings.items() if value is not None}
        chosen = {**defaults, **given, "exit_with": os.getpid()}
        self.socket = str(chosen["socket"])
        self.log = folder / "rdmad.log"
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [PROGRAMS / "rdmad", *(_flag(name, value) for name, value in chosen.items())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={k: v for k, v in os.environ.items() if not k.startswith("RDMAD_")},
                start_new_session=True,  # Ctrl-C is for the program, which may well go on.
            )
        self._owner = os.getpid()
        self._drain_seconds = 0
        self._stopped = False
        atexit.register(self.stop)  # This also keeps it running when nothing refers to it.
        try:
            self.address = self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        self._drain_seconds = int(str(chosen["drain_seconds"]))  # The daemon has checked it.

    def __enter__(self) -> "Daemon":
        _entered.append((self, os.environ.get(_SOCKET_VARIABLE)))
        os.environ[_SOCKET_VARIABLE] = self.socket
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
            _end(self._process, self._drain_seconds + _STOP_SECONDS)
            shutil.rmtree(self.log.parent, ignore_errors=True)
        while _entered and _entered[-1][0]._stopped:
            if (earlier := _entered.pop()[1]) is None:
                os.environ.pop(_SOCKET_VARIABLE, None)
            else:
                os.environ[_SOCKET_VARIABLE] = earlier

    def _wait_until_ready(self) -> str:
        # A Client cannot ask for the daemon's address, so rdmactl does.
        ask = [
            str(PROGRAMS / "rdmactl"),
            "status",
            "--json",
            "--wait=0.2",
            "--socket",
            self.socket,
        ]
        deadline = time.monotonic() + _START_SECONDS
        while True:
            status = subprocess.run(ask, capture_output=True, encoding="utf-8", check=False)
            if self._process.poll() is not None:
                said = self.log.read_text(errors="replace")[-_LOG_TAIL:].strip()
                is_usage = self._process.returncode == _EXIT_USAGE
                kind = InvalidArgumentError if is_usage else UnavailableError
                raise kind(f"the daemon did not start: {said}")
            if status.returncode == 0:
                return str(json.loads(status.stdout)["address"])
            if time.monotonic() > deadline:
                raise DeadlineExceededError(
                    f"the daemon was not ready within {_START_SECONDS} s: "
                    f"{(status.stderr or status.stdout).strip()}"
                )


def _flag(name: str, value: object) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"--{name.replace('_', '-')}={str(value).lower() if isinstance(value, bool) else value}"


def _end(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    process.terminate()
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
