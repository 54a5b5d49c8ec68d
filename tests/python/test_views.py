"""staged.tensors()."""

import gc
import re
from pathlib import Path

import pytest
import torch

import rdmad
from tests.python.helpers import commit, commit_ranks, raises, same


def private_bytes():
    return int(re.search(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def row_shards(tensors, rank, count):
    return {
        name: rdmad.Shard(t.chunk(count)[rank], t.shape, (rank * -(-len(t) // count), 0))
        for name, t in tensors.items()
    }


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_views_are_not_copies(clients, remote, ranks):
    tensors = {
        "small": torch.randn(6, 5),
        "odd rows": torch.randn(4096, 1537),
        "large": torch.randn(4096, 2048),
    }
    commit_ranks(clients[1], [row_shards(tensors, rank, ranks) for rank in range(ranks)])
    with clients[0 if remote else 1].stage("m") as staged:
        staged.wait()
        before = private_bytes()
        views = staged.tensors()
        assert same(views, tensors)
        assert private_bytes() - before < 0.05 * views.report.bytes


@pytest.mark.parametrize("remote", [False, True])
def test_views_of_any_resharding_are_right(clients, remote):
    tensors = {
        "w": torch.randn(1001, 777),
        "v": torch.randint(0, 99, (3001, 333), dtype=torch.int8),
    }
    commit_ranks(clients[1], [row_shards(tensors, rank, 3) for rank in range(3)])
    into = {
        "w": rdmad.Shard(torch.zeros(1001, 400), (1001, 777), (0, 377)),
        "v": rdmad.Shard(torch.zeros(2900, 333, dtype=torch.int8), (3001, 333), (7, 0)),
    }
    views = clients[0 if remote else 1].stage("m", into).tensors()
    assert same(views, {"w": tensors["w"][:, 377:], "v": tensors["v"][7:2907]})
    assert not into["w"].tensor.any()


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_writing_to_a_view_changes_nothing_for_others(client, framework):  # FROZEN
    tensors = {"large": torch.ones(1 << 20), "small": torch.ones(3)}
    commit(client, tensors)
    into = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    with client.stage("m", into) as staged:
        for view in staged.tensors(framework).values():
            view[:] = 7
            assert (view == 7).all()
        assert same(staged.tensors(), tensors)
        staged.install()
    assert same(into, tensors)
    assert same(client.pull("m"), tensors)


def test_a_view_holds_its_lease_beyond_the_stage_and_the_client(daemon, client):  # PINNED
    commit(client, {"w": torch.ones(1 << 20)})
    with rdmad.connect(daemon.socket) as reader, reader.stage("m") as staged:
        tail = staged.tensors()["w"][-100_000:]
    with raises(rdmad.FailedPreconditionError, "closed"):
        staged.tensors()
    del reader, staged
    gc.collect()
    for _ in range(5):
        commit(client, {"w": torch.zeros(1 << 20)})
    assert tail.eq(1).all()
    assert len(daemon.ctl("status")["leases"]) == 1
    del tail
    assert daemon.ctl("status")["leases"] == []


def test_what_is_staged_outlives_the_daemon(daemon, client):
    commit(client, {"w": torch.ones(1 << 20)})
    with client.stage("m") as staged:
        early = staged.tensors()
        daemon.kill()
        assert early["w"].eq(1).all()
        assert staged.tensors()["w"].eq(1).all()
        with raises(rdmad.FailedPreconditionError, "without `into`"):
            staged.install()
