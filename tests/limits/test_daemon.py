"""Limits that a real daemon is taken past. It runs under caps, goes on, and loses nothing."""

import contextlib
import re
import shlex
import socket
import struct
from pathlib import Path

import grpc
import numpy as np
import pytest

import rdmad
from tests.deploy.helpers import total, watched
from tests.system.etcd import Etcd
from tests.system.helpers import eventually, fails, pulled, unless_sanitized
from tests.system.test_grpc import begin_push, session_with, upload
from tools import cluster as clusters
from tools import weights

pytestmark = unless_sanitized("needs more memory than the cap")

CAPS = [f"--data={2**30}", "--cpu=30", f"--stack={2**21}"]  # Threads' stacks count as data.
HELD = weights.random_transformer(layers=1, hidden=64, seed=1)
SMALL = {"w": np.ones(4, np.uint8)}


@pytest.fixture
def capped(cluster, monkeypatch):
    """Returns a function that starts a daemon. Each must still serve at the end of the test."""
    programs = cluster.folder / "bin"
    programs.mkdir()
    (programs / "rdmactl").symlink_to(clusters.BIN / "rdmactl")
    command = shlex.join(["prlimit", *CAPS, str(clusters.BIN / "rdmad")])
    (programs / "rdmad").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (programs / "rdmad").chmod(0o755)
    monkeypatch.setattr(clusters, "BIN", programs)
    held = weights.save(cluster.folder / "held.safetensors", HELD)

    def start(*flags, **variables):
        daemon = watched(cluster, "capped", "--transports=tcp", *flags, **variables)
        daemon.ctl("push", "held", held)
        return daemon

    yield start
    for daemon in cluster.daemons:
        assert pulled(daemon, name="held") == HELD
        daemon.ctl("push", "later", held)
        assert not any(actor["restarts"] for actor in daemon.ctl("status")["actors"])
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        assert int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) < 256 * 1024


@pytest.fixture
def daemon(capped):
    return capped()


@pytest.fixture
def client(daemon):
    with rdmad.connect(daemon.socket) as connected:
        yield connected


@pytest.fixture
def raw(daemon):
    """The API and a session, with no library to check what is sent."""
    with session_with(daemon) as (api, session, _):
        yield api, session


def refused(phrase):
    return pytest.raises((rdmad.Error, grpc.RpcError), match=re.escape(phrase))


def upload_bytes(api, session, data):
    for offset in range(0, len(data), 2**20):
        chunk, last = data[offset : offset + 2**20], offset + 2**20 >= len(data)
        answer = api("Upload", session=session, offset=offset, chunk=chunk, last=last)
    return answer.document


def query(model, **fields):
    return {"name": {"model": model}, "timeout_seconds": 600, **fields}


def start_call(api, method, **fields):
    request = api.message(f"rdmad.v1.{method}Request", **fields).SerializeToString()
    return api.channel.unary_unary(f"/rdmad.v1.Daemon/{method}").future(request)


def rows_and_columns(client, size):
    """Pushes a square by rows, and returns a destination that wants it by columns."""
    whole, into = np.ones((size, size), np.uint8), np.zeros((size, size), np.uint8)
    rows = [rdmad.Shard(whole[i : i + 1], whole.shape, (i, 0)) for i in range(size)]
    client.push("square", {"w": rows}).wait_committed()
    return {"w": [rdmad.Shard(into[:, i : i + 1], into.shape, (0, i)) for i in range(size)]}


def test_shards_aliases_and_their_bytes(raw):
    for empty_entry in (b"\x0a\0", b"\x12\0"):  # Parsed, these would pass the cap.
        with refused("at most 4000000 shards, of 1.00 PiB in all, and as many aliases"):
            begin_push(*raw, upload_bytes(*raw, empty_entry * 24_000_000))
    api, session = raw
    tensor = {"name": "w", "dtype": "U8", "shape": [2**48]}
    shards = [{"tensor": tensor, "box": {"offset": [0], "extent": [2**48]}}] * 5
    layout = api.message("rdmad.v1.Layout", shards=shards).SerializeToString()
    with refused("1.00 PiB"):
        begin_push(*raw, upload_bytes(*raw, layout))


def test_copies(client):
    columns = rows_and_columns(client, 4001)
    for _ in range(3):
        with refused("more than 16000000 copies"):
            client.pull("square", columns)


def test_plans_are_dropped_when_their_client_has_gone(daemon, client):
    whole = np.ones((40_000, 400), np.uint8)
    with session_with(daemon) as (api, session, _):
        tensor = {"name": "w", "dtype": "U8", "shape": whole.shape}
        boxes = [{"offset": [0, i], "extent": [40_000, 1]} for i in range(400)]
        columns = [{"tensor": tensor, "box": box} for box in boxes]
        for i in range(500):  # To plan them all would pass the cap on time.
            aliases = [{"name": str(i), "target": "w"}]
            layout = api.message("rdmad.v1.Layout", shards=columns, aliases=aliases)
            document = upload_bytes(api, session, layout.SerializeToString())
            api("Stage", session=session, layout=document, query=query("tall"))
        rows = [rdmad.Shard(whole[i : i + 1], whole.shape, (i, 0)) for i in range(len(whole))]
        client.push("tall", {"w": rows}).wait_committed()
        eventually(lambda: len(api("GetStatus").transfers) > 400)
    assert client.pull("tall", framework="numpy")["w"].all()


def test_the_workspace(client, raw):
    with refused("of the daemon's workspace, which is 512.0 MiB"):
        client.pull("square", rows_and_columns(client, 4000))  # The most copies that there may be.
    with refused("of the daemon's workspace"):
        begin_push(*raw, upload_bytes(*raw, b"\x0a\0" * 4_000_000))
    with refused("of the daemon's workspace"):
        client.push("notes", SMALL, metadata={"notes": "x" * 100 * 2**20})


def test_ranks(client):
    with refused("from 1 to 16384"):
        client.push("wide", SMALL, version=1, rank=0, world_size=16_385)


def test_ranks_of_a_group(client):
    client.subscribe("held", group="largest", rank=1023, size=1024).close()
    with refused("from 1 to 1024"):
        client.subscribe("held", group="larger", rank=0, size=1025)


def test_dimensions(raw):
    begin_push(*raw, upload(*raw, [1] * 64, [0] * 64, [1] * 64))
    with refused("65 dimensions, and the limit is 64"):
        begin_push(*raw, upload(*raw, [1] * 65, [0] * 65, [1] * 65))
    with refused("at most 64 dimensions"):
        begin_push(*raw, upload(*raw, [1] * 2_000_000, [], []))


def test_elements(raw):
    begin_push(*raw, upload(*raw, [2**24, 2**24], [0, 0], [1, 1]))
    with refused("the limit of 2^48 elements"):
        begin_push(*raw, upload(*raw, [2**24, 2**24 + 1], [0, 0], [1, 1]))


def test_a_tensors_name(client):
    client.push("named", {"é" * 2048: SMALL["w"]}).wait_committed()
    for name in ("x" * 4097, "x" * 2**23):
        with refused("at most 4096"):
            client.push("named", {name: SMALL["w"]})


def test_the_names_of_models_and_runs(client, raw):
    client.push("m" * 255, SMALL, run="r" * 255).wait_committed()
    for too_long in (query("m" * 256), query("held", run="r" * 256)):
        with refused("256 bytes; use at most 255"):
            raw[0]("Describe", query=too_long)


def test_other_names(cluster, client, raw):
    client.subscribe("held", group="g" * 255, rank=0, size=1).close()
    with refused("256 bytes; use at most 255"):
        client.subscribe("held", group="g" * 256, rank=0, size=1)
    with refused("256 bytes; use at most 255"):
        raw[0]("ListVersions", name={"name_space": "n" * 256})
    for flag in ("--node-name", "--cluster"):
        process = clusters.start("rdmad", f"--socket={cluster.folder / 'no.sock'}", flag, "n" * 256)
        assert "256 bytes; use at most 255" in process.communicate(timeout=30)[1]


def test_a_safetensors_header(daemon, tmp_path):
    with (tmp_path / "large.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 100_000_001))
        file.truncate(100_000_009)
    with fails("the format allows 100000000"):
        daemon.ctl("push", "large", file.name)


def test_kept_versions(client):
    with refused("from 1 to 128"):
        client.push("kept", SMALL, keep=129)
    for _ in range(130):
        client.push("kept", SMALL, keep=128).wait_committed()
    assert len(client.versions("kept")) == 128


def test_versions_that_wait_to_commit(daemon, client):
    def push(rank_client, rank, version):
        return rank_client.push("waiting", SMALL, version=version, rank=rank, world_size=2)

    waiting = [push(client, 0, version) for version in range(1, 17)]
    with refused("16 versions are waiting to commit"):
        push(client, 0, 17)
    with rdmad.connect(daemon.socket) as other:
        for version, handle in enumerate(waiting, start=1):
            push(other, 1, version).wait_committed()
            handle.wait_committed()


def test_versions_that_wait_for_the_store(capped, cluster):
    marker = cluster.folder / "stall"
    library = (clusters.BIN / "rdmactl").resolve().with_name("libstalled_disk.so")
    variables = {"LD_PRELOAD": str(library), "STALL_WHILE": str(marker)}
    daemon = capped("--store", cluster.folder / "store", "--persist", **variables)
    marker.touch()
    with rdmad.connect(daemon.socket) as client:
        waiting = [client.push("slow", SMALL, version=version) for version in range(1, 5)]
        eventually(lambda: "committed version 4 of model 'slow'" in daemon.log.read_text())
        with refused("4 versions behind"):
            client.push("slow", SMALL, version=5, timeout=1)
        marker.unlink()
        for handle in waiting:
            handle.wait_committed()


def test_fenced_runs(daemon):
    def push(run):
        with rdmad.connect(daemon.socket) as client:
            client.push("fenced", SMALL, run=str(run), publication=True).wait_committed()

    for run in range(257):
        push(run)
    with refused("is fenced"):
        push(1)
    push(0)


def test_pins(daemon, raw):
    api, session = raw
    pins = [api("Pin", session=session, query=query("held")).pin for _ in range(1024)]
    with rdmad.connect(daemon.socket) as other:
        with refused("the model has 1024 pins"):
            other.pin("held")
        api("Release", session=session, stage=pins[0])

        def pin_again():
            with contextlib.suppress(rdmad.ResourceExhaustedError), other.pin("held"):
                return True
            return False

        eventually(pin_again)


def test_a_jobs_id(raw):
    api, session = raw
    layout = upload(*raw, [8], [0], [8])
    push = {"session": session, "layout": layout, "world_size": 1, **query("job")}
    with refused("at most 255 bytes"):
        api("BeginPush", **push, trainer={"job": "j" * 256})
    api("BeginPush", **push, trainer={"job": "j" * 255})


def test_what_a_client_has_open(raw, client):
    api, session = raw
    layout = upload(*raw, [8], [0], [8])
    stage = {"session": session, "layout": layout, "query": query("absent")}
    stages = [api("Stage", **stage).stage for _ in range(1024)]
    with refused("1024 stages and subscriptions open"):
        api("Stage", **stage)
    api("Release", session=session, stage=stages[0])
    api("Stage", **stage)

    for model in range(1024):
        push = api(
            "BeginPush", session=session, layout=layout, world_size=1, **query(str(model))
        ).push
        api("EndPush", session=session, push=push)
    with refused("1024 pushes whose outcome it has not collected"):
        begin_push(*raw, layout)
    assert api("WaitCommit", session=session, push=push, wait_seconds=10).committed
    client.push("another", SMALL).wait_committed()


@pytest.fixture
def small_etcd():
    with Etcd(1, "--max-request-bytes=2000") as etcd:
        yield etcd


def test_a_record_in_etcd(small_etcd, capped):
    with rdmad.connect(capped("--join", small_etcd.url).socket) as client:

        def push_many():
            for _ in range(128):
                client.push("kept", SMALL, keep=128, timeout=20).wait_committed()

        for _ in range(3):  # The record is then too full even for the news that a push has failed.
            with refused("--max-request-bytes"):
                push_many()
        assert client.pull("kept", framework="numpy")["w"].all()


def test_peer_tests(daemon, raw):
    api, _ = raw
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peer = f"127.0.0.1:{silent.getsockname()[1]}"
        calls = [start_call(api, "TestPeer", peer=peer) for _ in range(5)]
        (first,) = eventually(lambda: [call for call in calls if call.done()])
        assert "4 tests of peers are under way" in first.details()
        for call in calls:
            call.cancel()


def test_a_flood_of_calls_is_refused_and_holds_up_nobody_else(daemon, client, raw):  # ALONE
    api, session = raw
    calls = [start_call(api, "Describe", query=query("absent")) for _ in range(4096 + 10)]
    eventually(lambda: sum(call.done() for call in calls) == 10)
    for call in [call for call in calls if call.done()]:
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "limit of 4096 calls in flight" in call.details()
    assert total(daemon, "refusals_total", queue="client_calls") == 10

    client.push("another", SMALL).wait_committed()
    assert client.describe("another").tensors.keys() == SMALL.keys()
    api("Release", session=session, stage=1)

    for call in calls:
        call.cancel()
    eventually(lambda: start_call(api, "GetStatus").code() == grpc.StatusCode.OK)
