"""Living in a trainer's process: imports, signals, threads, forks, exit and long runs."""

import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import rdmad
from tests.python.helpers import commit, raises, run_script, start_script
from tests.system.helpers import eventually, unless_sanitized

USE_THE_OTHERS = """
import grpc, torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
with grpc.insecure_channel("unix:" + os.environ["RDMAD_SOCKET"]) as channel:
    assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
assert torch.ones(2).sum() == 2
"""
USE_RDMAD = """
import rdmad
with rdmad.connect() as client:
    client.push("m", {"w": b"abc"}).wait_committed()
    client.pull("m", {"w": (into := bytearray(3))})
print(into.decode())
"""


@pytest.mark.parametrize("rdmad_first", [True, False])
def test_it_works_before_and_after_torch_grpcio_and_protobuf(daemon, rdmad_first):
    parts = [USE_RDMAD, USE_THE_OTHERS][:: 1 if rdmad_first else -1]
    assert run_script("import os\n" + "".join(parts * 2), daemon) == "abc\nabc"


def test_it_needs_neither_torch_nor_numpy(daemon):
    absent = "import sys; sys.modules.update(torch=None, numpy=None)\n"
    loaded = "print(any(x in open('/proc/self/maps').read() for x in ('libtorch', 'libibverbs')))"
    assert run_script(absent + USE_RDMAD + loaded, daemon) == "abc\nFalse"
    new = "import rdmad; print(type(rdmad.connect().pull('m')['w']).__name__)"
    assert run_script(new, daemon) == "ndarray"


@pytest.mark.parametrize(
    "wait",
    [
        "client.pull('absent')",
        "client.stage('absent').wait()",
        "client.subscribe('absent').wait()",
        "client.describe('absent')",
        "client.push('lonely', {}, world_size=2).wait_committed()",
        "client.push('m', large, version=2)",
        "asyncio.run(client.pull_async('absent'))",
    ],
)
def test_ctrl_c_interrupts_a_wait_and_the_client_goes_on(cluster, wait):
    script = f"""
        import asyncio, os, signal, threading, time, rdmad
        signal.signal(signal.SIGINT, signal.default_int_handler)
        large = {{"w": bytes(700_000)}}
        client = rdmad.connect()
        client.push("m", large, version=1).wait_committed()  # Now memory is short.
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        client.push("m", {{"w": b"small"}}, version=2).wait_committed()
        os._exit(0)
    """
    assert run_script(script, cluster.alone("solo", "--host-memory=1MiB")) == "interrupted"


def test_a_signal_handler_may_use_the_client_that_is_waiting(daemon):
    script = """
        import signal, rdmad
        client = rdmad.connect()
        signal.signal(signal.SIGALRM, lambda *_: client.push("m", {}, rank=1, world_size=2))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        client.push("m", {"w": b"abc"}, world_size=2).wait_committed()
        print("committed")
    """
    assert run_script(script, daemon) == "committed"


def test_other_threads_run_during_a_copy(client):
    def tick():
        while not done.wait(0.001):
            ticks.append(None)

    tensors = {"w": np.ones(1 << 28, np.uint8)}
    ticks, done = [], threading.Event()
    ticker = threading.Thread(target=tick)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # The ticker now runs only when this thread gives the GIL away.
    try:
        ticker.start()
        client.push("m", tensors)
        during_push = len(ticks)
        with client.stage("m", tensors) as staged:
            staged.wait()
            ticks.clear()
            staged.install()
            during_install = len(ticks)
    finally:
        done.set()
        ticker.join()
        sys.setswitchinterval(interval)
    assert min(during_push, during_install) > 0


@pytest.mark.parametrize("grpc_fork_support", ["0", "1"])
def test_forked_children_harm_nothing(grpc_fork_support):  # ALONE
    script = """
        import gc, os, sys, warnings, torch, rdmad
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, on forking with threads.
        with rdmad.start(), rdmad.connect() as client:
            client.push("m", {"w": torch.ones(1 << 20)}).wait_committed()
            pending = client.push("m", {"w": torch.zeros(1 << 20)}, version=2, world_size=2)
            into = {"w": torch.zeros(1 << 20)}
            staged, updates = client.stage("m", into), client.subscribe("m")
            view = staged.tensors()["w"]

            loader = torch.utils.data.DataLoader(
                range(4), num_workers=1, multiprocessing_context="fork"
            )
            assert [int(batch) for batch in loader] == [0, 1, 2, 3]
            if (child := os.fork()) == 0:
                try:
                    client.pull("m")
                except rdmad.FailedPreconditionError as error:
                    print("forked" in str(error))
                del staged, updates, view, pending
                gc.collect()
                sys.exit()  # This leaves both blocks, and runs every exit handler.
            assert os.waitpid(child, 0)[1] == 0

            assert view.eq(1).all() and staged.install() and into["w"].eq(1).all()
            assert updates.wait().version == 1
            client.push("m", {}, version=2, rank=1, world_size=2)
            pending.wait_committed()
            print(updates.wait().version)
    """
    assert run_script(script, GRPC_ENABLE_FORK_SUPPORT=grpc_fork_support) == "True\n2"


def test_a_program_that_just_ends_waits_for_its_commit(daemon, client):
    script = """
        import rdmad
        client = rdmad.connect()
        client.push("m", {"w": b"abc"}, version=1, world_size=2)
        print("pushed")
    """
    with start_script(script, daemon) as trainer:
        assert trainer.stdout.readline() == "pushed\n"
        time.sleep(0.3)
        commit(client, {}, version=1, rank=1, world_size=2)
        assert trainer.wait() == 0


def test_a_thread_whose_wait_ends_during_shutdown_does_not_abort_the_process(daemon):
    script = """
        import threading, time, rdmad
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(1)
        client, slow = rdmad.connect(), Slow()
        wait = {"target": client.pull, "args": ("absent",), "kwargs": {"timeout": 0.5}}
        threading.Thread(**wait, daemon=True).start()
        time.sleep(0.2)
        print("leaving")
    """
    assert run_script(script, daemon) == "leaving"


def test_a_failure_that_nobody_waited_for_is_raised_on_leaving(daemon):
    with raises(rdmad.DeadlineExceededError, "rank 1"), rdmad.connect(daemon.socket) as client:
        client.push("m", {}, world_size=2, timeout=0.1)
    with raises(rdmad.FailedPreconditionError, "closed"):
        client.pull("m")


def test_start_runs_private_daemons_for_the_life_of_a_block():
    with rdmad.start(listen="127.0.0.1:0", transports=["tcp"]) as first:
        with rdmad.start(listen="127.0.0.1:0", transports="tcp", join=first.address) as second:
            commit(first.connect(), {"w": np.ones(4)})
            assert os.environ["RDMAD_SOCKET"] == second.socket
            assert rdmad.connect().pull("m").report.bytes_by_transport == {"tcp": 32}
        assert rdmad.connect().pull("m").report.bytes_by_transport == {"shm": 32}
    assert "RDMAD_SOCKET" not in os.environ
    assert not first.log.parent.exists()
    with raises(rdmad.UnavailableError, "Start the daemon"):
        first.connect()
    with raises(rdmad.InvalidArgumentError, "--host-memory"):
        rdmad.start(host_memory="plenty")


def test_a_private_daemon_runs_though_nothing_refers_to_it():
    script = (
        "import rdmad; rdmad.start().connect().push('m', {'w': b'a'}).wait_committed(); print(1)"
    )
    assert run_script(script) == "1"


def test_a_private_daemon_outlives_its_thread_and_not_its_process(tmp_path):
    script = f"""
        import threading, time, rdmad
        started = []
        start = lambda: started.append(rdmad.start(socket="{tmp_path}/s"))
        (thread := threading.Thread(target=start)).start()
        thread.join()
        time.sleep(0.5)
        started[0].connect()
        print(started[0].log)
        input()
    """
    with start_script(script) as owner:
        log = Path(owner.stdout.readline().strip())
        assert (tmp_path / "s").exists()
        owner.send_signal(signal.SIGKILL)
    eventually(lambda: not (tmp_path / "s").exists())
    log.unlink()
    log.parent.rmdir()


def resources(pid):
    process = Path(f"/proc/{pid}")
    status = (process / "status").read_text()
    return {
        "descriptors": len(list((process / "fd").iterdir())),
        "threads": int(re.search(r"Threads:\s+(\d+)", status)[1]),
        "mappings": len((process / "maps").read_text().splitlines()),
        "KiB": sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", status))),
    }


STEPPER = """
    import asyncio, sys, torch, rdmad
    client = rdmad.connect()
    tensors = {f"w{i}": torch.zeros(20_000 if i == 0 else 10) for i in range(20)}
    if not (is_trainer := input() == "trainer"):
        updates = client.subscribe("m", tensors, group="replica")
    for step in map(int, sys.stdin):
        if is_trainer:
            for tensor in tensors.values():
                tensor.fill_(step)
            given = iter(tensors.items()) if step % 2 else tensors
            client.push("m", given, version=step, metadata={"step": "any"})
        else:
            asyncio.run(client.pull_async("m", tensors, version=step))
            assert tensors["w0"].eq(step).all()
            with updates.wait() as staged:
                assert staged.tensors()["w0"].eq(step).all()
                staged.install()
            assert client.pull("m", version=step)["w19"].eq(step).all()
        print(step)
"""


@unless_sanitized("keeps memory of its own")
@pytest.mark.timeout(600)
@pytest.mark.long
def test_a_thousand_steps_leave_resources_flat(pair):  # BOUNDED
    with start_script(STEPPER, pair[1]) as trainer, start_script(STEPPER, pair[0]) as reader:

        def run(steps):
            for step in steps:
                for process in (trainer, reader):
                    print(step, file=process.stdin, flush=True)
                    assert process.stdout.readline() == f"{step}\n", process.stderr.read()
            time.sleep(0.5)
            return [resources(p.pid) for p in (trainer, reader, pair[0].process, pair[1].process)]

        print("trainer", file=trainer.stdin, flush=True)
        print("reader", file=reader.stdin, flush=True)
        warm, after = run(range(1, 201)), run(range(201, 1201))

    # Pools start their threads only when first needed. A leak at every step would show as 1000.
    slack = {"descriptors": 2, "threads": 8, "mappings": 48, "KiB": 1536}
    for who, before, now in zip(["trainer", "reader", *"AB"], warm, after, strict=True):
        print(who, before, now)
        assert all(now[kind] - before[kind] <= slack[kind] for kind in slack), (who, before, now)
