import contextlib

import pytest

from rdmad._serving.engine import Engine
from rdmad._serving.updater import Updater
from tests.python.serving.loaders import Watched


@pytest.fixture
def trainer(clients, pair, monkeypatch):
    """A client on one node. Updaters connect to the other."""
    monkeypatch.setenv("RDMAD_SOCKET", str(pair[0].socket))
    return clients[1]


@pytest.fixture
def updating(trainer):
    """Makes an updater of a model or an engine."""
    with contextlib.ExitStack() as stack:

        def make(model):
            engine = model if isinstance(model, Engine) else Watched(model)
            return stack.enter_context(contextlib.closing(Updater(engine)))

        yield make
