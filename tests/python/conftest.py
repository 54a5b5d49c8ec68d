import os

import pytest

import rdmad
from tests.python.programs import Program


@pytest.fixture(autouse=True)
def _no_user_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RDMAD_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def client(daemon):
    with rdmad.connect(daemon.socket) as connected:
        yield connected


@pytest.fixture
def clients(pair):
    """A reader's client and a trainer's, on two nodes."""
    with rdmad.connect(pair[0].socket) as reader, rdmad.connect(pair[1].socket) as trainer:
        yield reader, trainer


@pytest.fixture
def program(cluster):
    started = []

    def start(daemon, **variables):
        started.append(Program(daemon, **variables))
        return started[-1]

    yield start
    for each in started:
        each.kill()
