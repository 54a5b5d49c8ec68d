"""A replica that follows its trainer by itself."""

import contextlib
import os
import time

import pytest
import torch

import rdmad
from rdmad._serving.engine import Engine
from rdmad._serving.follower import Follower, State
from rdmad._serving.request import StartUp
from rdmad._serving.updater import Updater
from tests.python.helpers import commit
from tests.python.ranks import Ranks
from tests.python.serving.loaders import Half, checkpoint, cold, holds
from tests.system.helpers import eventually

FOLLOW = StartUp(model="m", follow=True)


class Replica:
    def __init__(self, rank=0, *groups):
        self.model = Half(rank)
        self.updater = Updater(Engine(self.model, *groups))
        self.updater.is_reader = False
        self.updater.start(FOLLOW)
        self.follower = Follower(self.updater, FOLLOW, "r0")

    def step(self):
        """As an engine would between two of its own. Returns the version that it then serves."""
        if self.follower.advance() is State.READY:
            self.follower.switch()
        return self.updater.serving.version

    def has(self, seed):
        return holds(self.model, cold(Half(self.model.rank), checkpoint(seed)))


@pytest.fixture
def replica(trainer):
    commit(trainer, checkpoint(1))
    made = Replica()
    with contextlib.closing(made.follower):
        yield made


def listed(trainer):
    return [(reader.group, reader.rank, reader.version) for reader in trainer.readers("m")]


def test_it_is_one_reader_that_serves_each_version(trainer, replica):
    for version in (1, 2, 3):
        if version > 1:
            commit(trainer, checkpoint(version))
        eventually(replica.follower.has_news)
        eventually(lambda version=version: replica.step() == version)
        assert replica.has(version)
        assert not replica.follower.has_news()
        trainer.wait_installed("m", version, groups="r0", timeout=30)
        assert listed(trainer) == [("r0", 0, version)]


def test_it_passes_over_a_version_that_it_must_refuse(trainer, replica, caplog):  # WHOLE
    commit(trainer, {"down.weight": checkpoint(2)["down.weight"]})
    eventually(lambda: replica.step() == 1 and "cannot switch to version 2" in caplog.text)
    assert replica.has(1)
    assert not replica.follower.has_news()
    commit(trainer, checkpoint(3))
    eventually(lambda: replica.step() == 3)
    assert replica.has(3)


def test_a_quick_trainer_does_not_starve_it(trainer, replica):
    commit(trainer, checkpoint(2))
    eventually(lambda: replica.follower.advance() is State.READY)
    commit(trainer, checkpoint(3))
    assert replica.step() == 2
    eventually(lambda: replica.step() == 3)


def test_it_follows_a_new_run_to_a_lower_number(trainer, replica):  # CURRENT
    commit(trainer, checkpoint(5), version=5)
    eventually(lambda: replica.step() == 5)
    commit(trainer, checkpoint(2), version=2, run="resumed")
    eventually(lambda: replica.step() == 2)
    assert replica.has(2)


def test_it_catches_up_after_a_sleep(trainer, replica):
    assert replica.follower.catch_up() is None
    commit(trainer, checkpoint(2))
    assert replica.follower.catch_up().version == 2
    replica.updater.discard()
    replica.model.down.zero_()
    assert replica.follower.catch_up().version == 2
    assert replica.has(2)
    eventually(lambda: replica.step() == 2 and listed(trainer) == [("r0", 0, 2)])


def test_it_wakes_onto_its_old_version_if_it_must_refuse_the_newest(trainer, replica):
    replica.updater.discard()
    replica.model.down.zero_()
    commit(trainer, {"down.weight": checkpoint(2)["down.weight"]})
    with pytest.raises(rdmad.InvalidArgumentError):
        replica.follower.catch_up()
    assert replica.updater.is_whole
    assert replica.has(1)


def test_it_outlasts_a_restart_of_its_daemon(client, daemon, monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", str(daemon.socket))
    commit(client, checkpoint(1))
    replica = Replica()
    with contextlib.closing(replica.follower):
        daemon.restart()
        commit(client, checkpoint(2), version=2)
        eventually(lambda: replica.step() == 2 and listed(client) == [("r0", 0, 2)])
        assert replica.has(2)


_replicas = []


def start_rank(socket):
    os.environ["RDMAD_SOCKET"] = socket
    _replicas.append(Replica(torch.distributed.get_rank(), torch.distributed.group.WORLD))


def step_until(version):
    """Returns what was served at each step."""
    served, deadline = [], time.monotonic() + 30
    while version not in served:
        assert time.monotonic() < deadline
        served.append(_replicas[0].step())
    assert _replicas[0].has(version)
    return served


def test_its_ranks_switch_at_the_same_step(client, daemon, tmp_path):  # WHOLE
    commit(client, checkpoint(1))
    with Ranks(2, tmp_path / "store") as ranks:
        ranks.run(start_rank, str(daemon.socket))
        for version in (2, 3):
            commit(client, checkpoint(version))
            first, second = ranks.run(step_until, version)
            assert first == second
        client.wait_installed("m", 3, count=1, timeout=30)
        assert sorted(listed(client)) == [("r0", 0, 3), ("r0", 1, 3)]
