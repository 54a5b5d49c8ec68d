"""A rank's connection to its node's supervisor."""

import contextlib
import dataclasses
import errno
import json
import os
import socket
import subprocess
import sys
import time
import weakref

from rdmad._errors import FailedPreconditionError, UnavailableError
from rdmad._launch import messages
from rdmad._launch.messages import Message, Spec
from rdmad._launch.ranks import peer_uid

_CONNECT_INTERVAL_SECONDS = 0.01
_CONNECT_ATTEMPTS = 1000
_LEAVE_SECONDS = 60  # More than a supervisor needs to stop its daemon, even by SIGKILL.

# It imports what this process would. `python -m` would look in the working folder first.
_SUPERVISOR = """import sys
sys.path[:] = sys.argv[2:]
from rdmad._launch.supervisor import main
main()
"""

_members: "weakref.WeakSet[Member]" = weakref.WeakSet()


class Member:
    """Connects to the supervisor. The first rank of a node to get here also starts it.

    Attributes:
        is_first: Whether this rank started the supervisor. It must then pass the cards on.
    """

    def __init__(self, spec: Spec, meeting_point: str, launcher: int | None) -> None:
        """Ranks with one `meeting_point` share a daemon. It stops if their launchers end."""
        self._name = spec.name
        self._unread = b""
        # An abstract address: only one process can bind it, and it leaves no file behind.
        address = f"\0{meeting_point}"
        with socket.socket(socket.AF_UNIX) as listener:
            self.is_first = _bind(listener, address)
            self._socket = _connect(address)
            _members.add(self)
            try:
                self.send({messages.LAUNCHER: launcher})
                if self.is_first:
                    _start_supervisor(spec, listener)
            except BaseException:
                self.close()
                raise

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a supervisor that has gone.
            self._socket.settimeout(None)
            self._socket.sendall(messages.encode(message), socket.MSG_NOSIGNAL)

    def receive(self, timeout: float | None = None) -> Message:
        """Returns an empty message at the timeout, and raises if the job has failed to start."""
        self._socket.settimeout(timeout)
        while b"\n" not in self._unread:
            try:
                received = self._socket.recv(1 << 16)
            except TimeoutError:
                return {}
            except ConnectionError:
                received = b""
            if not received:
                raise UnavailableError(
                    f"node {self._name}: the process that starts the daemon has ended; see the "
                    "job's standard error"
                )
            self._unread += received
        line, _, self._unread = self._unread.partition(b"\n")
        message: Message = json.loads(line)
        if failure := message.get(messages.OUTCOME):
            raise messages.unpack(failure)
        return message

    def finish(self) -> None:
        """Waits until every rank of the job has finished or gone, and the daemon has stopped."""
        self._part({messages.FINISHED: True}, timeout=None)

    def leave(self) -> None:
        """Waits for no other rank. The last rank of a node does wait for the daemon to stop."""
        self._part({messages.LEAVING: True}, timeout=_LEAVE_SECONDS)

    def close(self) -> None:
        self._socket.close()

    def _part(self, last_word: Message, timeout: float | None) -> None:
        with self._socket, contextlib.suppress(OSError):
            self.send(last_word)
            self._socket.settimeout(timeout)
            while self._socket.recv(1 << 16):
                pass


def _bind(listener: socket.socket, address: str) -> bool:
    try:
        listener.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    listener.listen(socket.SOMAXCONN)
    return True


def _connect(address: str) -> socket.socket:
    for _ in range(_CONNECT_ATTEMPTS):
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(address) == 0 and peer_uid(connection) == os.geteuid():
            return connection
        connection.close()
        time.sleep(_CONNECT_INTERVAL_SECONDS)  # The first rank may have bound it, and not listened.
    raise FailedPreconditionError(
        f"cannot share a daemon with this node's other ranks: the Unix socket @{address[1:]} is "
        "closed or is another user's. Call start_job() once in each process that the launcher "
        "starts, and not in their children"
    )


def _start_supervisor(spec: Spec, listener: socket.socket) -> None:
    started = subprocess.run(
        [sys.executable, "-c", _SUPERVISOR, str(listener.fileno()), *map(str, sys.path)],
        input=json.dumps(dataclasses.asdict(spec)).encode(),
        stdout=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        start_new_session=True,  # torchrun signals the whole process group of each rank.
        check=False,
    )
    if started.returncode != 0:
        raise UnavailableError(
            f"node {spec.name}: {sys.executable}, which was to start the daemon, exited with "
            f"{started.returncode}; see the job's standard error"
        )


def _forget_in_child() -> None:
    """A forked child, such as a data loader's worker, must not keep its rank alive."""
    for member in _members:
        member.close()


os.register_at_fork(after_in_child=_forget_in_child)
