"""Bad input gets a clear error, and nothing that the daemon holds is lost."""

import contextlib
import json
import os
import random
import socket
import struct

import pytest

from tests.system.helpers import fails, pulled, run
from tools import weights
from tools.cluster import Cluster
from tools.weights import frame

HELD = weights.random_transformer(layers=1, hidden=64, seed=1)


@pytest.fixture(scope="module")
def nodes():
    with Cluster() as cluster:
        data_port = cluster.reserve_port()
        holder = cluster.node("holder", "--host-memory=1MiB", "--data-port", data_port)
        holder.data_port = data_port
        holder.ctl("push", "policy", weights.save(cluster.folder / "held.safetensors", HELD))
        yield holder, cluster.node("peer")
        assert [daemon.stop() for daemon in cluster.daemons] == [0, 0]


@pytest.fixture
def holder(nodes):
    yield nodes[0]
    assert [entry["version"] for entry in nodes[0].ctl("ls")["versions"]] == [1]  # ALONE
    assert pulled(nodes[0], "--version=1") == HELD
    assert not any(actor["restarts"] for actor in nodes[0].ctl("status")["actors"])


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def raw(text, data=b""):
    return struct.pack("<Q", len(text)) + text + data


BAD_FILES = {
    "empty": (b"", "truncated"),
    "cut in the length": (b"\x10\0\0", "truncated"),
    "cut in the header": (frame({"w": entry()}, b"")[:-5], "truncated"),
    "cut in the data": (frame({"w": entry()}, b"abc"), "truncated"),
    "huge header": (b"\xff" * 8 + b"{}", "header claims"),
    "not json": (raw(b"{oops"), "not a JSON object"),
    "not an object": (frame([1], b""), "not a JSON object"),
    "not utf-8": (raw(b'{"\xff": 1}'), "UTF-8"),
    "deeply nested": (raw(b'{"w":' + b"[" * 500_000 + b"]" * 500_000 + b"}"), "no dtype"),
    "entry is a number": (frame({"w": 3}, b""), "no dtype"),
    "unknown dtype": (frame({"w": entry("F128")}, b"abcd"), "'F128'"),
    "negative shape": (frame({"w": entry(shape=[-4])}, b"abcd"), "negative"),
    "fractional shape": (frame({"w": entry(shape=[4.5])}, b"abcd"), "whole numbers"),
    "shape wraps to four": (frame({"w": entry(shape=[2**62 + 1, 4])}, b"abcd"), "overflows"),
    "shape beyond 64 bits": (frame({"w": entry(shape=[2**64 + 4])}, b"abcd"), "overflowing"),
    "too many dimensions": (frame({"w": entry(shape=[4] + [1] * 64)}, b"abcd"), "limit is 64"),
    "shape lies": (frame({"w": entry("F32")}, b"abcd"), "takes 16 bytes"),
    "offsets reversed": (frame({"w": entry(offsets=[4, 0])}, b"abcd"), "data_offsets"),
    "offsets far out": (frame({"w": entry(offsets=[2**63 - 5, 2**63 - 1])}, b"abcd"), "only 4"),
    "overlap": (frame({"a": entry(), "b": entry(offsets=[2, 6])}, b"abcdef"), "overlap"),
    "gap": (frame({"w": entry(offsets=[2, 6])}, b"abcdef"), "gap"),
    "trailing bytes": (frame({"w": entry()}, b"abcde"), "belong to no tensor"),
    "half a byte": (frame({"w": entry("F4", [3], [0, 2])}, b"ab"), "whole number of bytes"),
    "bad metadata": (frame({"__metadata__": {"a": 1}}, b""), "__metadata__"),
    "no tensors": (frame({}, b""), "no tensors"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "torch.save": (b"PK\x03\x04" + b"\0" * 100, "torch.save"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_files(holder, tmp_path, kind):
    content, phrase = BAD_FILES[kind]
    (tmp_path / "bad.safetensors").write_bytes(content)
    with fails("bad.safetensors", phrase):
        holder.ctl("push", "policy", tmp_path / "bad.safetensors")


@pytest.mark.parametrize(
    ("weight_map", "phrase"),
    [
        ({"w": "../outside.safetensors"}, "not a file inside its folder"),
        ({"w": "/etc/passwd"}, "not a file inside its folder"),
        ({"w": 3}, "not a file inside its folder"),
        ({"w": "absent.safetensors"}, "No such file"),
        ({"w": "dangling.safetensors"}, "link to a missing file"),
        ({"w": "fifo"}, "not a regular file"),
        ({"other": "a.safetensors"}, "lacks it"),
        ([], "weight_map"),
    ],
)
def test_bad_indexes(holder, tmp_path, weight_map, phrase):
    folder = tmp_path / "model"
    for path in (tmp_path / "outside.safetensors", folder / "a.safetensors"):
        weights.save(path, {"w": weights.random_tensor("U8", (4,), 0)})
    (folder / "dangling.safetensors").symlink_to("nothing")
    os.mkfifo(folder / "fifo")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with fails(phrase):
        holder.ctl("push", "policy", folder)


def test_bad_folders(holder, tmp_path, model):
    with fails("no .safetensors file"):
        holder.ctl("push", "policy", tmp_path)
    weights.save(tmp_path / "model-00001-of-00002.safetensors", model)
    with fails("only 1 of a series of 2"):
        holder.ctl("push", "policy", tmp_path)
    weights.save(tmp_path / "model-00002-of-00002.safetensors", model)
    with fails("is in both"):
        holder.ctl("push", "policy", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{\n"weight_map": {},\n}')
    with fails("not JSON", "line 3"):
        holder.ctl("push", "policy", tmp_path)


@pytest.mark.parametrize("name", ["../x", "/x", "..", "a//b", "", "a\nb", "x" * 256, "\udcff"])
def test_bad_names(holder, tmp_path, model_file, name):
    for command in (["push", name, model_file], ["pull", name, tmp_path], ["rm", name]):
        with fails("model name"):
            holder.ctl(*command)
    if name:
        with fails("namespace"):
            holder.ctl("push", "policy", model_file, "--namespace", name)
        with fails("run label"):
            holder.ctl("push", "policy", model_file, "--run", name)


def test_a_push_over_the_budget(holder, tmp_path):
    big = weights.save(
        tmp_path / "big.safetensors", {"w": weights.random_tensor("U8", (2**21,), 0)}
    )
    with fails("needs 2.00 MiB", "budget is 1.00 MiB", "--host-memory"):
        holder.ctl("push", "policy", big, "--run=another")


def test_ranks_that_disagree(holder, tmp_path):
    def push_both(first, second, *second_flags):
        paths = [
            weights.save(tmp_path / f"{i}.safetensors", {"w": t})
            for i, t in enumerate((first, second))
        ]
        ranks = [
            holder.start_ctl("push", "policy", paths[0], "--shard=0/2"),
            holder.start_ctl("push", "policy", paths[1], "--shard=1/2", *second_flags),
        ]
        errors = [rank.communicate()[1] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [1, 1]
        assert errors[0] == errors[1]
        return errors[0]

    square = weights.random_tensor("F32", (4, 4), 0)
    assert "F32 [4, 4] on rank 0 but I32" in push_both(
        square, weights.random_tensor("I32", (4, 4), 0)
    )
    assert "but F32 [2, 8] on rank 1" in push_both(square, weights.random_tensor("F32", (2, 8), 0))
    assert "overlaps" in push_both(square, square, "--split=w=1")
    assert "different values" in push_both(*[weights.random_tensor("F32", (), i) for i in (0, 1)])


def test_a_failed_pull_leaves_the_earlier_file(holder, tmp_path):  # WHOLE
    (tmp_path / "model.safetensors").write_text("earlier")
    with fails("timed out", "version 9", "has 1"):
        holder.ctl("pull", "policy", tmp_path, "--version=9", "--timeout=0.3")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "model.safetensors": "earlier"
    }
    with fails("cannot write"):
        holder.ctl("pull", "policy", tmp_path / "model.safetensors" / "below")


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["frobnicate"],
        ["push", "policy"],
        *(
            ["pull", "policy", "out", flag]
            for flag in [
                "--shard=2/2",
                "--shard=1",
                "--shard=-1/2",
                "--split=w",
                "--split=w=x",
                "--version=-1",
                f"--version={2**64}",
                "--timeout=nan",
                "--timeout=0",
                "--bogus",
            ]
        ),
    ],
    ids=" ".join,
)
def test_wrong_usage_exits_with_2(arguments):
    status, output, errors = run("rdmactl", "--socket=/nonexistent", *arguments)
    assert (status, output, errors.startswith("rdmactl: ")) == (2, "", True)


def test_no_daemon_exits_with_1_and_json_says_why():
    status, output, _ = run("rdmactl", "--json", "ls", RDMAD_SOCKET="/nonexistent")
    assert status == 1
    assert "Start the daemon" in json.loads(output)["error"]["message"]


def test_a_second_daemon_on_the_same_socket_or_ports(holder, tmp_path):
    other = ["--socket", holder.socket.with_name("other.sock")]
    for flags, phrase in [
        (["--socket", holder.socket], "another rdmad is already running"),
        ([*other, "--listen", holder.address], "--listen"),
        ([*other, "--listen=127.0.0.1:0", "--data-port", holder.data_port], "--data-port"),
        (["--socket", holder.log], "is not a socket"),
    ]:
        status, _, errors = run("rdmad", *flags)
        assert (status, phrase in errors) == (1, True), errors
    assert holder.log.exists()


def test_garbage_on_every_port(holder, nodes):
    host, port = holder.address.rsplit(":", 1)
    ports = [
        (socket.AF_UNIX, socket.SOCK_STREAM, str(holder.socket)),
        (socket.AF_UNIX, socket.SOCK_SEQPACKET, f"{holder.socket}.fd"),
        (socket.AF_INET, socket.SOCK_STREAM, (host, int(port))),
        (socket.AF_INET, socket.SOCK_STREAM, (host, holder.data_port)),
    ]
    dice = random.Random(0)
    openings = [b"", b"GET / HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\0rdmadv2"]
    with contextlib.ExitStack() as left_open:
        for family, kind, address in ports:
            for size in [0, 1, 7, 24, 1000, 100_000] * 3:
                for opening in openings:
                    connection = left_open.enter_context(socket.socket(family, kind))
                    connection.settimeout(5)
                    connection.connect(address)
                    with contextlib.suppress(ConnectionError):
                        connection.sendall(opening + dice.randbytes(size))
                    if dice.random() < 0.5:
                        connection.close()
        assert pulled(nodes[1]) == HELD


def test_the_data_port_serves_nothing_without_a_key(holder):
    with socket.create_connection(("127.0.0.1", holder.data_port), timeout=10) as connection:
        connection.sendall(
            b"\0rdmadv2" + struct.pack("<QQQQ", 0, 0, 0, 4096) + b"not a request" * 3
        )
        assert connection.recv(4096) == b"\0refused"
