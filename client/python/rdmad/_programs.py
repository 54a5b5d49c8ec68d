"""The package's copies of the programs, and the commands that run them."""

import os
import signal
import sys
from pathlib import Path

from rdmad import _core
from rdmad._launch import ray_lookup
from rdmad._launch.folders import SOCKET_VARIABLE

# In an editable install the extension and the programs are not beside this file.
PROGRAMS = Path(_core.__file__).parent / "bin"


def rdmad() -> None:
    _become("rdmad")


def rdmactl() -> None:
    if socket := ray_lookup.find_socket():
        os.environ[SOCKET_VARIABLE] = socket
    _become("rdmactl")


def _become(name: str) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(PROGRAMS / name, [name, *sys.argv[1:]])
