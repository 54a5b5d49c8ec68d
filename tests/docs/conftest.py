import os

import pytest

import rdmad


@pytest.fixture(autouse=True)
def _no_user_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RDMAD_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def daemon(daemon, monkeypatch):
    """An example's own `rdmad.connect()` reaches this one."""
    monkeypatch.setenv("RDMAD_SOCKET", str(daemon.socket))
    return daemon


@pytest.fixture
def client(daemon):
    with rdmad.connect() as connected:
        yield connected
