import pytest

from tests.gpu.engine import Engine
from tests.needs import missing
from tools.cluster import BIN


@pytest.fixture(autouse=True)
def _needs_cuda():
    if not (BIN / "gpu_test").exists():
        missing("this build had no nvcc")


@pytest.fixture
def engine(lab):
    """Starts a rank that has allocated its weights. Its `start` gives one that has none."""
    started = []

    def start(daemon, **variables):
        started.append(Engine(daemon, **variables))
        return started[-1]

    def start_with_weights(daemon, *arguments, variables=None, **options):
        rank = start(daemon, **variables or {})
        rank.allocate(*arguments, **options)
        return rank

    start_with_weights.start = start
    yield start_with_weights
    for process in started:
        process.kill()
