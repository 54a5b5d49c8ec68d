import pytest

from tests.hardware.lab import Lab
from tests.system.helpers import Puppet
from tools import weights
from tools.cluster import Cluster


def pytest_addoption(parser):
    parser.addoption("--skip-long", action="store_true", help="skip the tests marked long")


def pytest_runtest_setup(item):
    if item.config.getoption("skip_long") and item.get_closest_marker("long"):
        pytest.skip("it is long; ./dev test -m long runs it")


@pytest.fixture
def cluster():
    with Cluster() as daemons:
        yield daemons
        for daemon in daemons.daemons:
            was_running = daemon.process.returncode is None  # Or else the test has ended it.
            status = daemon.stop() if was_running else 0
            print(f"---- {daemon.name}\n{daemon.log.read_text()}")
            assert status == 0, "the daemon crashed, or did not stop cleanly"  # ALONE


@pytest.fixture
def daemon(cluster):
    return cluster.alone("solo")


@pytest.fixture
def pair(cluster):
    """A reader's node, which hosts the catalog, and a trainer's."""
    return cluster.node("reader", "--transports=tcp"), cluster.node("trainer", "--transports=tcp")


@pytest.fixture
def puppet(cluster):
    started = []

    def start(*arguments, **variables):
        started.append(Puppet(*arguments, **variables))
        return started[-1]

    yield start
    for process in started:
        process.end()


@pytest.fixture
def model():
    return weights.random_transformer(layers=2, hidden=64)


@pytest.fixture
def model_file(tmp_path, model):
    return weights.save(tmp_path / "weights.safetensors", model)


@pytest.fixture
def lab(cluster):
    made = Lab(cluster)
    yield made
    for daemon in cluster.daemons:  # Teardown has rules too.
        assert daemon.process.returncode is not None or daemon.stop() == 0, daemon.log.read_text()
    assert [" ".join(words) for host in made.hosts for words in host.log("breach")] == []
