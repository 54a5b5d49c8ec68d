"""A daemon that runs out of file descriptors, or of room for clients, says so and recovers."""

import contextlib
import resource
import socket
import time
from pathlib import Path

import numpy
import pytest

import rdmad
from tests.deploy.helpers import get
from tests.limits.test_daemon import CAPS
from tests.system.helpers import eventually, fails, logs, pulled, run, unless_sanitized, waits_for
from tools.cluster import finish, start

LIMIT = 256
SHORT = "file descriptors"
BEGAN, ENDED = "not ready: ", "there is room again"
WEIGHTS = {"w": numpy.arange(1000, dtype=numpy.float32)}


def launch(cluster, *flags, limits=f"{LIMIT}:{LIMIT}", caps=()):
    """A node whose `doors` are the kinds and addresses of all its listeners."""
    data, metrics = cluster.reserve_port(), cluster.reserve_port()
    daemon = cluster.launch(
        "host",
        *["--listen=127.0.0.1:0", "--transports=tcp", "--data-port", data, *flags],
        f"--metrics=127.0.0.1:{metrics}",
        launcher=["prlimit", f"--nofile={limits}", *caps],
    )
    daemon.wait_ready()
    daemon.metrics = f"127.0.0.1:{metrics}"
    control = int(daemon.address.split(":")[1])
    daemon.doors = {
        "rpc": (socket.AF_UNIX, socket.SOCK_STREAM, str(daemon.socket)),
        "sessions": (socket.AF_UNIX, socket.SOCK_SEQPACKET, f"{daemon.socket}.fd"),
        "control": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", control)),
        "data": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", data)),
        "metrics": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", metrics)),
    }
    return daemon


def knock(stack, daemon, door):
    family, kind, address = daemon.doors[door]
    connection = stack.enter_context(socket.socket(family, kind))
    connection.connect(address)
    connection.settimeout(30)
    return connection


def open_session(stack, daemon):
    """Connects as a client does, without a client's threads."""
    knock(stack, daemon, "rpc")
    greeting = knock(stack, daemon, "sessions").recv(4096)
    assert len(greeting) == 9, greeting  # A session's number, and no refusal.


def descriptors_of(daemon):
    return {int(entry.name) for entry in Path(f"/proc/{daemon.process.pid}/fd").iterdir()}


@contextlib.contextmanager
def with_no_descriptor(daemon):
    """Lowers its limit to just what it has open."""
    pid = daemon.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as fillers:
        while len(used := descriptors_of(daemon)) <= max(used):
            knock(fillers, daemon, "sessions").recv(4096)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (len(used), limits[1]))
        yield
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@contextlib.contextmanager
def unable_to_open(daemon):
    """Lowers its limit to the standard streams, so that nothing which it closes makes room."""
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    yield
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)


def share_of_a_core(daemon):
    clock = (~daemon.process.pid << 3) | 2  # As clock_getcpuclockid makes it.
    before = time.clock_gettime(clock)
    time.sleep(1)
    return time.clock_gettime(clock) - before


def says_it_is_short(daemon):
    status, output, errors = run("rdmactl", "status", "--socket", daemon.socket)
    code, why = get(daemon.metrics, "/readyz")
    return (status, code) == (1, 503) and SHORT in output + errors and SHORT in why


def check_recovery(cluster, daemon, model, model_file):
    daemon.wait_ready()
    assert get(daemon.metrics, "/readyz") == (200, "ok\n")
    daemon.ctl("push", "policy", model_file)
    assert pulled(cluster.node("late", "--transports=tcp")) == model
    logs(daemon, ENDED)
    log = daemon.log.read_text()
    assert (log.count(BEGAN), log.count(ENDED)) == (1, 1)


@pytest.mark.parametrize("door", ["rpc", "sessions", "control", "data", "metrics"])
def test_a_flood_on_any_listener_shows_and_passes(cluster, model, model_file, door):  # BOUNDED
    daemon = launch(cluster)
    with contextlib.ExitStack() as flood:
        for _ in range(LIMIT + 20):
            knock(flood, daemon, door)
        logs(daemon, BEGAN)
        if door != "metrics":  # That port soon closes idle connections.
            eventually(lambda: says_it_is_short(daemon))
    check_recovery(cluster, daemon, model, model_file)


@unless_sanitized("needs descriptors of its own to check an object's type")
def test_with_none_left_probes_are_answered_and_no_listener_spins(cluster, model, model_file):
    daemon = launch(cluster)
    with with_no_descriptor(daemon), contextlib.ExitStack() as callers:
        for door in ("rpc", "sessions", "control", "data") * 10:
            knock(callers, daemon, door)
        logs(daemon, BEGAN)
        for _ in range(12):  # More than it has set aside.
            assert says_it_is_short(daemon)
        assert get(daemon.metrics, "/healthz")[0] == 200
        for _ in range(10):
            knock(callers, daemon, "metrics")
        assert share_of_a_core(daemon) < 0.15
    check_recovery(cluster, daemon, model, model_file)


def test_a_low_limit_refuses_clients_and_keeps_room_for_peers(cluster, model, model_file):
    daemon = launch(cluster)
    assert f"allows {LIMIT // 4} clients" in daemon.log.read_text()
    daemon.ctl("push", "policy", model_file)
    with contextlib.ExitStack() as clients:
        for _ in range(LIMIT // 4):
            open_session(clients, daemon)
        with pytest.raises(rdmad.ResourceExhaustedError, match=f"{LIMIT} {SHORT}.*ulimit -Hn"):
            rdmad.connect(daemon.socket)
        assert pulled(cluster.node("peer", "--transports=tcp")) == model


def test_versions_leave_room_for_the_client_that_removes_them(cluster):
    daemon = launch(cluster)
    pushed = []

    def push_many():
        with rdmad.connect(daemon.socket) as client:
            for index in range(LIMIT):
                client.push(f"m{index}", WEIGHTS, publication=True).wait_committed()
                pushed.append(f"m{index}")

    with pytest.raises(rdmad.ResourceExhaustedError, match=f"{SHORT}.*remove versions"):
        push_many()
    assert len(pushed) > LIMIT // 2
    assert len(pulled(cluster.node("peer", "--transports=tcp"), name="m0")) == 1
    waits_for(daemon, SHORT)
    for name in pushed[: LIMIT // 4]:
        daemon.ctl("rm", name)
    daemon.wait_ready()  # It keeps few of those segments as spares.
    with rdmad.connect(daemon.socket) as client:
        client.push("larger", {"w": numpy.zeros(100_000)}).wait_committed()


@pytest.mark.filterwarnings("ignore::rdmad.FallbackWarning")
@unless_sanitized("needs descriptors of its own to check an object's type")
def test_the_store_and_the_certificates_outlast_a_shortage(cluster, tmp_path):
    certificates = tmp_path / "certs"
    finish(start("rdmactl", "certs", certificates, "--json"))
    daemon = launch(cluster, "--tls-dir", certificates, "--store", tmp_path / "store", "--persist")
    with rdmad.connect(daemon.socket) as client:
        client.push("policy", WEIGHTS, version=1).wait_committed()
    daemon.restart()  # Version 1 is now only in the store.
    into = {"w": numpy.zeros_like(WEIGHTS["w"])}
    with rdmad.connect(daemon.socket) as client:
        with unable_to_open(daemon):
            finish(start("rdmactl", "certs", certificates, "--renew", "--json"))
            logs(daemon, "keeping the certificates from before")
            with pytest.raises(rdmad.Error, match=f"{SHORT}|Too many open files"):
                client.pull("policy", into=into, timeout=2)
            with pytest.raises(rdmad.ResourceExhaustedError, match=SHORT):
                client.push("other", {"w": numpy.zeros(100_000)})
        logs(daemon, "loaded new certificates")
        assert client.pull("policy", into=into).version == 1
        assert (into["w"] == WEIGHTS["w"]).all()
        for version in range(2, 6):  # Which leaves a spare segment, so the next needs no new one.
            client.push("policy", WEIGHTS, version=version).wait_committed()
        eventually(lambda: daemon.ctl("status")["memory"]["free_bytes"])
        with unable_to_open(daemon), pytest.raises(rdmad.Error, match="open files") as failure:
            client.push("policy", WEIGHTS, version=6).wait_committed()
        assert "--store" not in str(failure.value)
        client.push("policy", WEIGHTS, version=7).wait_committed()


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 16_384:
        pytest.skip("4096 clients need a hard limit of 16,384 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@unless_sanitized("needs too much memory for so many connections")
@pytest.mark.usefixtures("many_descriptors")
def test_client_4097_is_told_the_limit_under_the_usual_soft_limit(cluster):
    daemon = launch(cluster, limits="1024:16384", caps=CAPS)
    limit = "the limit of 4096 clients"
    with contextlib.ExitStack() as clients:
        for _ in range(4095):
            open_session(clients, daemon)
        with rdmad.connect(daemon.socket) as last:
            with pytest.raises(rdmad.ResourceExhaustedError, match=limit) as refusal:
                rdmad.connect(daemon.socket)
            assert "Start the daemon" not in str(refusal.value)
            for command in ("ls", "doctor"):
                with fails(limit):
                    daemon.ctl(command)
            with fails(limit, '"waiting_for"'):
                daemon.ctl("status")
            assert limit in run("puppet", RDMAD_SOCKET=str(daemon.socket))[1]
            assert limit in get(daemon.metrics, "/readyz")[1]
            last.push("policy", WEIGHTS).wait_committed()
        daemon.wait_ready()
        assert len(daemon.ctl("ls")["versions"]) == 1


def test_a_client_that_is_out_of_descriptors_is_not_told_to_start_the_daemon(daemon):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    rdmad.connect(daemon.socket).close()
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(rdmad.ResourceExhaustedError, match="this process's files"):
            rdmad.connect(daemon.socket)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
