import warnings

import pytest

from tests.python.ranks import Ranks


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks") / "store") as started:
        started.run(warnings.simplefilter, "ignore")
        yield started
