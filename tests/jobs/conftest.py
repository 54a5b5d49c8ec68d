import pytest

from tests.jobs.launches import Launches


@pytest.fixture
def launches(tmp_path):
    with Launches(tmp_path) as made:
        yield made
