"""The private folder in which a job keeps its socket and its log on each node."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from pathlib import Path

from rdmad._errors import UnavailableError

SOCKET_VARIABLE = "RDMAD_SOCKET"

SOCKET = "rdmad.sock"
LOG = "rdmad.log"
READY = "ready"  # An empty file, made once the daemon has joined the job's other daemons.

# A socket's path must be short, so this is not whatever TMPDIR names.
_PARENT = Path("/tmp")
_PREFIX = "rdmad-job-"
_LOCK = "supervisor.lock"


def name_for(*identity: object) -> str:
    """Every process of this user that gives the same identity gets the same name."""
    return _PREFIX + hashlib.sha256(ascii((os.geteuid(), *identity)).encode()).hexdigest()[:16]


def folder_for(*identity: object) -> Path:
    return _PARENT / name_for(*identity)


def is_ready(folder: Path) -> bool:
    """Whether a job of this user has its daemon there. Anyone can make a folder in /tmp."""
    return folder.name.startswith(_PREFIX) and _is_ours(folder) and (folder / READY).exists()


def claim(folder: Path) -> None:
    """Makes the folder, and locks it for as long as this process lives."""
    _remove_abandoned()
    try:
        folder.mkdir(mode=0o700)
        fcntl.flock(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        (folder / LOG).touch()
    except OSError as error:
        raise UnavailableError(f"cannot make a folder for the daemon: {error}") from error


def _remove_abandoned() -> None:
    """Removes what is left when a supervisor itself is killed, as Slurm does with SIGKILL."""
    for folder in filter(_is_ours, _PARENT.glob(f"{_PREFIX}*")):
        with contextlib.suppress(OSError), (folder / _LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (folder / LOG).exists():  # Otherwise its supervisor has yet to take the lock.
                shutil.rmtree(folder)


def _is_ours(folder: Path) -> bool:
    try:
        return folder.lstat().st_uid == os.geteuid()
    except OSError:
        return False
