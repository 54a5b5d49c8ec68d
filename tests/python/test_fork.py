"""Processes that are forked after their parent connected."""

import signal
import textwrap

import pytest

import rdmad
from tests.python.helpers import commit, raises, run_script, start_script

PRELUDE = """
import os, signal, sys, threading, time, traceback, warnings, rdmad
warnings.simplefilter("ignore", DeprecationWarning)  # Python's, on forking with threads.

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            work()
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def read(client, **options):
    client.pull("m", {"w": (into := bytearray(1))}, **options)
    return into[0]

def increment():
    with rdmad.connect() as own:
        own.push("m", {"w": bytes([read(own) + 1])})
"""


def forking(script):
    return PRELUDE + textwrap.dedent(script)


@pytest.mark.parametrize("then", ["parent.close()", "pass"])
def test_children_and_grandchildren_connect_for_themselves(daemon, then):  # CURRENT
    script = f"""
        def child():
            with rdmad.connect() as own, own.subscribe("m") as updates:
                assert updates.wait().version == 1
                in_child(increment)
                assert updates.wait().tensors()["w"][0] == 2
            increment()

        parent = rdmad.connect()
        parent.push("m", {{"w": bytes([1])}}).wait_committed()
        {then}
        in_child(child)
        print(read(rdmad.connect()))
    """
    assert run_script(forking(script), daemon) == "3"


def test_a_fork_may_come_while_other_threads_are_in_calls(daemon):  # ALONE
    script = """
        def push_and_pull(model):
            while not done.is_set():
                parent.push(model, {"w": bytes(1 << 22)}).wait_committed()
                parent.pull(model, {"w": bytearray(1 << 22)})

        def reconnect():
            while not done.is_set():
                rdmad.connect().close()

        parent, done = rdmad.connect(), threading.Event()
        parent.push("m", {"w": bytes([0])}).wait_committed()
        threads = [
            threading.Thread(target=lambda: print(read(parent, version=41))),
            threading.Thread(target=reconnect),
            *(threading.Thread(target=push_and_pull, args=[model]) for model in "ab"),
        ]
        for thread in threads:
            thread.start()
        for _ in range(40):
            in_child(increment)
        done.set()
    """
    assert run_script(forking(script), daemon) == "40"


def test_the_parents_objects_say_to_connect_again(daemon):  # ALONE
    script = """
        def child():
            increment()  # Having a connection of its own changes nothing for them.
            for use in (lambda: read(parent), push.wait_committed, staged.install, updates.poll):
                try:
                    use()
                except rdmad.FailedPreconditionError as error:
                    print("connect again" in str(error))
            for inherited in (staged, updates, parent):
                inherited.close()

        parent = rdmad.connect()
        push = parent.push("m", {"w": bytes([1])})
        staged, updates = parent.stage("m", {"w": (into := bytearray(1))}), parent.subscribe("m")
        staged.wait()
        in_child(child)
        staged.install()
        print(into[0], read(parent))
    """
    assert run_script(forking(script), daemon).split() == ["True"] * 4 + ["1", "2"]


def test_a_subscription_that_the_parent_is_waiting_on_does_not_hang_a_child(daemon):  # ALONE
    script = """
        def child():
            try:
                updates.wait()
            except rdmad.FailedPreconditionError as error:
                print("connect again" in str(error))

        parent = rdmad.connect()
        updates = parent.subscribe("m")
        waiter = threading.Thread(target=updates.wait)
        waiter.start()
        while not updates._native.busy:
            time.sleep(0.01)
        in_child(child)
        parent.push("m", {"w": bytes([1])})
        waiter.join()
    """
    assert run_script(forking(script), daemon) == "True"


def test_a_signal_handler_may_fork_during_a_call(daemon):  # ALONE
    script = """
        def fork(*_):
            if (child := os.fork()) != 0:
                assert os.waitpid(child, 0)[1] == 0
                parent.push("m", {"w": bytes([1])})

        parent = rdmad.connect()
        signal.signal(signal.SIGALRM, fork)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            print(read(parent))
        except rdmad.FailedPreconditionError as error:
            print("connect again" in str(error))
    """
    assert run_script(forking(script), daemon).split() == ["True", "1"]


@pytest.mark.parametrize("grpc_fork_support", ["0", "1"])
def test_the_parent_may_also_use_grpcio(daemon, grpc_fork_support):  # CURRENT
    script = """
        import grpc
        from grpc_health.v1 import health_pb2, health_pb2_grpc
        with grpc.insecure_channel("unix:" + os.environ["RDMAD_SOCKET"]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            assert check(health_pb2.HealthCheckRequest()).status == 1
            parent = rdmad.connect()
            parent.push("m", {"w": bytes([1])}).wait_committed()
            in_child(increment)
            print(read(parent), check(health_pb2.HealthCheckRequest()).status)
    """
    variables = {"GRPC_ENABLE_FORK_SUPPORT": grpc_fork_support, "GRPC_VERBOSITY": "NONE"}
    assert run_script(forking(script), daemon, **variables) == "2 1"


def test_a_child_that_just_ends_waits_for_its_commit(daemon, client):  # CURRENT
    script = """
        parent = rdmad.connect()
        if (child := os.fork()) == 0:
            own = rdmad.connect()
            own.push("m", {"w": b"abc"}, version=1, world_size=2)
            print("pushed")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    """
    with start_script(forking(script), daemon) as family:
        assert family.stdout.readline() == "pushed\n"
        with raises(rdmad.DeadlineExceededError):
            client.pull("m", timeout=0.3)
        assert family.poll() is None
        commit(client, {}, version=1, rank=1, world_size=2)
        assert family.wait() == 0


def test_the_parents_session_ends_with_it_and_the_childs_goes_on(daemon, client):  # ALONE
    script = """
        parent = rdmad.connect()
        parent.push("m", {}, version=1, world_size=3)
        if os.fork() == 0:
            own = rdmad.connect()
            print("connected")
            input()
            print(own.push("other", {"w": b"abc"}).version)
            sys.exit()
        signal.pause()
    """
    with start_script(forking(script), daemon) as family:
        assert family.stdout.readline() == "connected\n"
        push = client.push("m", {}, version=1, rank=1, world_size=3)
        family.send_signal(signal.SIGKILL)
        with raises(rdmad.AbortedError, "rank 0"):
            push.wait_committed(timeout=10)
        assert family.communicate("\n", timeout=10) == ("1\n", "")


def test_a_child_shares_its_parents_private_daemon_and_may_start_its_own():  # ALONE
    script = """
        def child():
            with rdmad.start(), rdmad.connect() as own:
                print(own.versions())
            increment()
            private.stop()

        with rdmad.start() as private, rdmad.connect() as parent:
            parent.push("m", {"w": bytes([1])}).wait_committed()
            in_child(child)
            print(read(parent))
    """
    assert run_script(forking(script)) == "[]\n2"
