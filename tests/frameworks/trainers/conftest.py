import warnings

import pytest

import rdmad
from tests.python.ranks import Ranks


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks") / "store") as started:
        started.run(warnings.simplefilter, "ignore")
        yield started


@pytest.fixture
def client(daemon):
    with rdmad.connect(daemon.socket) as connected:
        yield connected
