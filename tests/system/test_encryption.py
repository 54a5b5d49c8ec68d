"""Weights under TLS on the data port, and --encrypt."""

import contextlib
import re
import select
import shutil
import ssl
import struct
import subprocess

import pytest

from tests.hardware.lab import by_name, codes, one_roce
from tests.needs import missing
from tests.system.capture import UNSHARE, capture_sync
from tests.system.certificates import certs, issue
from tests.system.data_port import REFUSED, REQUEST_MAGIC, ask, connect, data_address, tls_context
from tests.system.etcd import Etcd
from tests.system.helpers import Tap, fails, logs, pulled, run, waits_for
from tools import weights

HANDSHAKE, ENCRYPTED, CHANGE_CIPHER = 22, 23, 20
MAX_STRANGERS = 512


@pytest.fixture
def ours(tmp_path):
    return certs(tmp_path / "ours")


def record_types(stream):
    """Reads a stream as TLS records. Its sender may have stopped in the middle of the last."""
    types, at = [], 0
    while at + 5 <= len(stream):
        kind, size = struct.unpack_from("!B2xH", stream, at)
        types.append(kind)
        at += 5 + size
    return types


def test_a_capture_of_a_whole_sync_has_no_weights_and_no_key(ours, tmp_path):
    if subprocess.run([*UNSHARE, "true"], check=False).returncode != 0:
        missing("it needs a network namespace")
    model = weights.random_transformer(layers=2, hidden=256)
    model_file = weights.save(tmp_path / "model.safetensors", model)
    samples = [t.data[at : at + 16] for t in model.values() for at in range(0, len(t.data), 20_000)]

    def share_found(streams):
        everything = b"".join(streams)
        return sum(sample in everything for sample in samples) / len(samples)

    flags = ["--transports=tcp", "--tls-dir", ours]
    data, other = capture_sync(model_file, tmp_path / "clear", *flags, "--encrypt=none")
    assert share_found(data) > 0.95  # Some lie across two pieces.
    assert any(stream.startswith(REQUEST_MAGIC) for stream in data)  # A key follows that.

    data, other = capture_sync(model_file, tmp_path / "default", *flags)
    assert sum(map(len, data)) > weights.total_bytes(model)
    assert other
    assert share_found(data + other) == 0
    for stream in data + other:  # Keys are random, so this shows that there is no room for one.
        assert REQUEST_MAGIC not in stream
        hello, *rest = record_types(stream)
        assert hello == HANDSHAKE
        assert set(rest) <= {CHANGE_CIPHER, ENCRYPTED}


def test_a_changed_ciphertext_is_never_installed(cluster, ours, puppet):  # CHECKED, WHOLE
    reader_node = cluster.node("reader", "--transports=tcp", "--tls-dir", ours)
    with contextlib.closing(Tap(cluster, "trainer", "--tls-dir", ours)) as tap:
        trainer, reader = (puppet(node, rows=64_000) for node in (tap.daemon, reader_node))
        trainer.publish(1)
        reader.pull(1)

        tap.arm(flips=1)
        trainer.publish(2)
        reader.pull(2)
        assert (tap.flipped, reader.holds(2)) == (1, True)
        # TLS saw it before the checksum could: in a record's body, or rarely in its header.
        logs(reader_node, "a rail from node 'trainer' failed")
        assert re.search("encrypted bytes were changed|TLS failed", reader_node.log.read_text())

        tap.arm(flips=10**9)
        trainer.publish(3)
        with fails("node 'trainer'"):
            reader.pull(3, timeout=5)
        assert tap.flipped > 1
        assert reader.holds(2)


@pytest.mark.parametrize(
    ("holder", "reader"), [("tcp", "none"), ("none", "tcp"), ("all", "tcp"), ("none", "all")]
)
def test_nodes_that_disagree_say_so_and_move_nothing(
    cluster, ours, model_file, tmp_path, holder, reader
):
    def node(name, encrypt):
        store = [] if encrypt == "all" else ["--store", tmp_path / "store"]
        return cluster.node(name, "--tls-dir", ours, "--encrypt", encrypt, *store)

    trainer, server = node("trainer", holder), node("server", reader)
    trainer.ctl("push", "policy", model_file)
    said = f"node 'trainer' has --encrypt {holder} and node 'server' has --encrypt {reader}"
    with fails(said, "give every node the same --encrypt"):
        pulled(server)
    with fails(said):
        server.ctl("doctor", "--peer", "trainer")
    (peer,) = server.ctl("peers")["peers"]
    assert (peer["transport"], said in peer["reason"]) == ("", True)
    assert trainer.ctl("status")["bytes_sent"] == 0
    assert not list(tmp_path.glob("store/**/*.safetensors"))


def test_nodes_that_disagree_do_not_use_rdma_either(lab, ours, model):
    trainer = lab.node("trainer", one_roce(1), "--tls-dir", ours)
    reader = lab.node("reader", one_roce(2), "--tls-dir", ours, "--encrypt=none")
    lab.push(trainer, model)
    with fails("has --encrypt tcp and node 'reader' has --encrypt none"):
        pulled(reader)


def test_tls_against_no_tls_is_named_by_a_pull_and_by_doctor(cluster, ours):
    secure = cluster.node("secure", "--tls-dir", ours)
    plain = cluster.alone("plain", "--listen=127.0.0.1:0")
    for name, host, flags, phrase in [
        ("a", secure, [], "if it uses TLS, give this node --tls-dir"),
        ("b", plain, ["--tls-dir", ours], "it does not speak TLS"),
    ]:
        node = cluster.launch(name, "--listen=127.0.0.1:0", "--join", host.address, *flags)
        waits_for(node, phrase)
        with fails(host.address, phrase):
            pulled(node, "--timeout=1")
        with fails(host.address, phrase):
            node.ctl("doctor", "--peer", host.address)


def test_tls_against_no_tls_moves_nothing_where_etcd_joins_the_two(
    cluster, ours, model_file, tmp_path
):
    with Etcd() as etcd:
        flags = ["--listen=127.0.0.1:0", "--join", etcd.url, "--store", tmp_path / "store"]
        secure = cluster.alone("secure", *flags, "--tls-dir", ours)
        plain = cluster.alone("plain", *flags)
        for holder, reader, phrase in [
            (secure, plain, "if it uses TLS, give this node --tls-dir"),
            (plain, secure, "it does not speak TLS"),
        ]:
            holder.ctl("push", holder.name, model_file)
            with fails(f"node '{holder.name}'", phrase):
                pulled(reader, "--timeout=3", name=holder.name)
        assert not list(tmp_path.glob("store/**/*.safetensors"))


def test_the_data_port_answers_only_a_daemons_certificate_over_tls_1_3(cluster, ours, tmp_path):
    address = data_address(cluster.node("holder", "--tls-dir", ours))

    def answer(context):
        with contextlib.suppress(ssl.SSLError, ConnectionError), connect(address, context) as link:
            return ask(link, 0, 0)
        return b""

    older = tls_context(ours, ours)
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    identities = [
        None,
        certs(tmp_path / "theirs"),
        issue(ours, tmp_path / "old", seconds=(-600, -60)),
        issue(ours, tmp_path / "named", names="DNS:node-0"),
        issue(ours, tmp_path / "server", uses="serverAuth"),
    ]
    for context in [older, *(tls_context(ours, identity) for identity in identities)]:
        assert answer(context) == b""
    assert answer(None) != REFUSED
    assert answer(tls_context(ours, ours)) == REFUSED


def test_half_open_strangers_are_few_and_brief(cluster, ours, model, model_file):  # BOUNDED
    holder = cluster.node("holder", "--tls-dir", ours)
    address = data_address(holder)
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(connect(address)) for _ in range(MAX_STRANGERS + 50)]
        for stranger in strangers[50:]:
            with contextlib.suppress(ConnectionError):
                stranger.sendall(b"\x16\x03\x01\x02\x00\x01")  # The start of a handshake.

        def is_closed(stranger):
            with contextlib.suppress(ConnectionError):
                while stranger.recv(100):
                    pass
            return True

        assert all(map(is_closed, strangers[:50]))
        assert not select.select(strangers[-1:], [], [], 0)[0]  # So it was not the deadline.
        holder.ctl("push", "policy", model_file)
        assert pulled(cluster.node("reader", "--tls-dir", ours)) == model
        assert all(map(is_closed, strangers))


def test_the_data_port_takes_up_a_renewal(cluster, ours, tmp_path, puppet):
    live = shutil.copytree(ours, tmp_path / "live")
    holder = cluster.node("holder", "--tls-dir", live)
    trainer, reader = puppet(holder), puppet(cluster.node("reader", "--tls-dir", ours))

    def served():
        with connect(data_address(holder), tls_context(ours, ours)) as link:
            return ssl.DER_cert_to_PEM_cert(link.getpeercert(binary_form=True))

    trainer.publish(1)
    reader.pull(1)
    assert served() == (ours / "tls.crt").read_text()
    certs(live, "--renew")
    logs(holder, "loaded new certificates")
    assert served() == (live / "tls.crt").read_text() != (ours / "tls.crt").read_text()
    trainer.publish(2)
    reader.pull(2)
    assert reader.holds(2)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--encrypt=tcp", "add --tls-dir DIR"),
        ("--encrypt=all --insecure", "add --tls-dir DIR"),
        ("--encrypt=yes", "'yes' is not tcp, all or none"),
        ("--tls-dir=/none --encrypt=all --store=/none", "refuses the store"),
        ("--tls-dir=/none --encrypt=all --persist", "refuses the store"),
        ("--tls-dir=/none --encrypt=all --transports=tcp,disk", "refuses disk"),
        ("--tls-dir=/none --encrypt=all --transports=verbs,tcp", "refuses verbs"),
        ("--tls-dir=/none --encrypt=all --transports=libfabric", "refuses libfabric"),
        ("--tls-dir=/none --libfabric-provider=tcp", "would send weights in clear"),
    ],
)
def test_settings_that_break_the_promise_stop_the_start(flags, phrase):
    status, _, errors = run("rdmad", "--socket=/proc/none/socket", *flags.split())
    assert (status, phrase in errors) == (2, True), errors


def test_encrypt_all_leaves_rdma_out_and_that_is_no_fallback(lab, ours):
    trainer, reader = lab.pair(one_roce, "--tls-dir", ours, "--encrypt=all")
    sync = lab.sync(trainer, reader)
    assert (sync.transports, sync.route["fallback_cause"]) == ({"tcp"}, "")
    assert not trainer.host.bytes_read()
    assert not reader.host.bytes_read()
    devices = by_name(reader.ctl("doctor"))
    assert {name for name, device in devices.items() if device["usable"]} == {"tcp"}
    assert codes(devices["verbs"]) == {"cannot-encrypt"}
    assert "warning" not in reader.log.read_text()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", "none clear clear clear clear clear"),
        ("tls-dir = '{}'\nencrypt = 'none'", "none encrypted clear clear clear clear"),
        ("tls-dir = '{}'", "tcp encrypted encrypted clear clear clear"),
        ("tls-dir = '{}'\ntransports = 'tcp'", "tcp encrypted encrypted clear clear encrypted"),
        ("tls-dir = '{}'\nencrypt = 'all'", "all encrypted encrypted refused refused encrypted"),
    ],
    ids=["no_tls", "none", "default_on_rdma", "default_on_tcp", "all"],
)
def test_doctor_says_what_is_protected(lab, ours, tmp_path, settings, expected):
    config = tmp_path / "rdmad.toml"
    config.write_text(settings.format(ours))
    daemon = lab.node("node", one_roce(1), "--config", config)
    fields = ("encrypt", "control", "tcp", "rdma", "store", "route")
    protection = daemon.ctl("doctor")["protection"]
    assert protection == dict(zip(fields, expected.split(), strict=True))

    text = run("rdmactl", "doctor", "--socket", daemon.socket)[1]
    rows = {tuple(line.split()[:2]) for line in text.splitlines()}
    assert rows >= {(way, protection[way]) for way in fields[1:5]}
    assert ("are NOT encrypted" in text) == (protection["route"] == "clear")
