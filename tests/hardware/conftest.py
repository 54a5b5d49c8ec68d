import pytest

from tests.hardware.lab import Lab


@pytest.fixture
def lab(cluster):
    made = Lab(cluster)
    yield made
    for daemon in cluster.daemons:  # Teardown has rules too.
        assert daemon.process.returncode is not None or daemon.stop() == 0, daemon.log.read_text()
    assert [" ".join(words) for host in made.hosts for words in host.log("breach")] == []
