"""The ID that tells one job from another (CURRENT), when torch's store is or is not there."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import rdmad
from tests.python.helpers import commit, raises, start_script
from tests.python.models import Net, computes_as
from tests.python.ranks import Ranks

HOST = """
    import sys, torch.distributed as dist
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(store.port)
    sys.stdin.read()
"""


def join(port):
    """Makes a group of two whose store is another process's."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)


def push_without_the_store(socket, is_gone):
    if dist.get_rank() == 0:
        return
    with rdmad.connect(socket) as client:
        for step in (1, 2):
            commit(client, Net(step))
        if is_gone:
            with raises(rdmad.UnavailableError, "torch.distributed's store"):
                client.push("other", Net(1), version=1, rank=1, world_size=2)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "stuck"])
def test_a_push_of_one_rank_does_not_need_the_stores_host(daemon, client, tmp_path, fate):
    with start_script(HOST) as host, Ranks(2, tmp_path / "store") as ranks:
        try:
            ranks.run(join, int(host.stdout.readline()))
            host.send_signal(fate)
            os.waitid(os.P_PID, host.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            ranks.run(push_without_the_store, daemon.socket, fate == signal.SIGKILL)
        finally:
            host.kill()
    client.pull("m", server := Net(0))
    assert computes_as(server, Net(2))


def take_turns(socket):
    with rdmad.connect(socket) as client:
        for step in range(1, 5):
            if step % 2 == dist.get_rank():
                commit(client, {"w": torch.ones(1)}, version=step)
            dist.barrier()


def test_the_ranks_of_one_job_may_take_turns_to_push(daemon, client, tmp_path):
    with Ranks(2, tmp_path / "store") as ranks:
        ranks.run(take_turns, daemon.socket)
    assert client.versions("m")[-1].version == 4
