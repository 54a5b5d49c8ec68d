import concurrent.futures
import random
import time
import warnings

import pytest
import torch

import rdmad
from tests.python.helpers import commit, raises
from tests.system.helpers import eventually


def weights(step):
    return {"w": torch.full((1000,), float(step))}


def test_the_daemon_stages_unasked_and_a_slow_reader_skips_to_the_newest(clients, pair):
    reader, trainer = clients
    into = weights(0)
    updates = reader.subscribe("m", into)
    assert updates.poll() is None
    for step in range(1, 6):
        commit(trainer, weights(step))
        eventually(lambda n=step: pair[0].ctl("status")["bytes_received"] == 4000 * n)
    staged = updates.poll()
    assert staged.version == 5
    assert not into["w"].any()
    assert staged.install().bytes_by_transport == {"tcp": 4000}
    assert into["w"].eq(5).all()
    assert updates.poll() is None
    assert pair[0].ctl("status")["leases"] == []  # Installing it has closed it.
    with raises(rdmad.DeadlineExceededError, "no new version of model 'm'"):
        updates.wait(0.05)


def test_ranks_on_two_nodes_that_poll_at_random_install_the_same_versions(pair, clients):
    def follow(rank):
        dice, into, installed = random.Random(rank), weights(0), []
        with rdmad.connect(pair[rank % 2].socket) as client:
            updates = client.subscribe("m", into, group="replica", rank=rank, size=3)
            while installed[-1:] != [last]:
                time.sleep(dice.random() * 0.03 * rank)
                if staged := updates.poll():
                    installed.append(staged.install().version)
                    assert into["w"].eq(installed[-1]).all()
        return installed

    last = 100
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        ranks = [pool.submit(follow, rank) for rank in range(3)]
        for step in range(1, last + 1):
            commit(clients[1], weights(step))
            time.sleep(0.005)
        first, *others = [rank.result() for rank in ranks]
    assert others == [first, first]
    assert first == sorted(set(first))
    assert 1 < len(first) < last


def test_a_version_that_does_not_fit_is_raised_once_and_the_next_is_followed(client):
    into = weights(0)
    updates = client.subscribe("m", into)
    commit(client, {"model.w": torch.ones(1000)})
    with raises(rdmad.NotFoundError, "version 1", "Did you mean 'model.w'"):
        updates.wait()
    with raises(rdmad.DeadlineExceededError, "Did you mean"):
        updates.wait(1.5)
    commit(client, weights(2))
    assert updates.wait().install().version == 2


def test_without_into_an_update_gives_views(client):
    commit(client, weights(1))
    with client.subscribe("m") as updates, updates.wait() as staged:
        assert staged.tensors()["w"].eq(1).all()


def test_a_subscription_outlasts_a_restart_of_its_daemon(clients, pair):
    reader, trainer = clients
    updates = trainer.subscribe("m", weights(0), group="replica")
    commit(reader, weights(1))
    assert updates.wait().install().version == 1
    pair[1].kill()
    with raises(rdmad.UnavailableError, "Start the daemon"):
        updates.poll()
    commit(reader, weights(2))
    pair[1].restart()
    assert updates.wait().install().version == 2


def test_closing_ends_a_wait_and_frees_the_rank(client):
    updates = client.subscribe("m", group="replica", rank=1, size=2)
    with raises(rdmad.AlreadyExistsError, "rank 1"):
        client.subscribe("m", group="replica", rank=1, size=2)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(updates.wait, None)
        time.sleep(0.2)
        assert updates.poll() is None
        updates.close()
        with raises(rdmad.FailedPreconditionError, "closed"):
            waiting.result()
    with raises(rdmad.DeadlineExceededError, "rank 0 to subscribe"):
        client.subscribe("m", group="replica", rank=1, size=2).wait(0.05)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"rank": 1, "size": 2}, "for a group"),
        ({"group": "g", "rank": 2, "size": 2}, "from 0 to 1"),
        ({"group": "g", "size": 5000}, "1024"),
        ({"group": "a/b"}, "group name"),
    ],
)
def test_bad_groups(client, options, phrase):
    with raises(rdmad.InvalidArgumentError, phrase):
        client.subscribe("m", **options)


@pytest.fixture
def stepped_down(cluster):
    """Two clients whose daemons prefer verbs, which the trainer's node does not allow."""
    nodes = cluster.node("reader"), cluster.node("trainer", "--transports=tcp")
    with rdmad.connect(nodes[0].socket) as reader, rdmad.connect(nodes[1].socket) as trainer:
        yield reader, trainer


def test_a_step_down_the_ladder_warns_once_with_its_cause(stepped_down):  # LOUD
    reader, trainer = stepped_down
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            commit(trainer, weights(step))
            report = reader.pull("m", weights(0))
    (warning,) = caught
    assert (warning.category, warning.filename) == (rdmad.FallbackWarning, __file__)
    assert "node 'trainer' take a slower way. Using TCP" in str(warning.message)
    assert report.routes[0].fallback_cause.startswith("Not verbs: ")
    assert report.routes[0].reason in str(warning.message)


def test_a_warning_that_is_raised_writes_nothing_and_loses_no_update(stepped_down):  # WHOLE
    reader, trainer = stepped_down
    into = weights(0)
    updates = reader.subscribe("m", into)
    commit(trainer, weights(1))
    with pytest.raises(rdmad.FallbackWarning):  # These tests run with warnings as errors.
        updates.wait().install()
    assert not into["w"].any()
    assert updates.poll().install().version == 1
