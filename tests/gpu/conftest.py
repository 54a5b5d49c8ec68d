import os

import pytest

from tests.gpu.engine import Engine
from tools.cluster import BIN


@pytest.fixture(autouse=True)
def _needs_cuda():
    if not (BIN / "gpu_test").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this build had no nvcc")


@pytest.fixture
def engine(lab):
    """Starts a rank that has allocated its weights."""
    started = []

    def start(daemon, *arguments, variables=None, **options):
        started.append(Engine(daemon, **variables or {}))
        started[-1].allocate(*arguments, **options)
        return started[-1]

    yield start
    for process in started:
        process.kill()
