import pytest

from tests.system.catalogs import BuiltIn
from tests.system.etcd import Etcd


@pytest.fixture(params=["built-in", "etcd"])
def catalog(request, cluster):
    if request.param == "built-in":
        yield BuiltIn(cluster)
    else:
        with Etcd() as etcd:
            yield etcd


@pytest.fixture
def store(cluster):
    return cluster.folder / "store"


@pytest.fixture
def persist(store):
    return ["--store", store, "--persist"]


@pytest.fixture
def stall(cluster):
    """While this file exists, it holds up the writes of daemons that have `stalling_disk` of it."""
    marker = cluster.folder / "stall"
    yield marker
    marker.unlink(missing_ok=True)
