import tempfile
from pathlib import Path

import pytest

from tools.cluster import ROOT


@pytest.fixture(scope="session")
def deb():
    (path,) = (ROOT / "dist").glob("*.deb")
    return path


@pytest.fixture
def folder():
    """One that any user may use, with a path that is short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="rdmad-", dir="/tmp") as path:
        Path(path).chmod(0o777)
        yield Path(path)
