import pytest

from tests.frameworks.checkpoints import Checkpoints


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))
