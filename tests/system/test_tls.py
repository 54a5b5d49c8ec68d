"""Mutual TLS between daemons, and the command that makes its certificates."""

import contextlib
import os
import shutil
import signal
import socket
import ssl
import stat
import time

import grpc
import pytest

from tests.system.certificates import NODE_FILES, certs, issue, openssl
from tests.system.data_port import GRANTED, REFUSED, ask, connect, data_address, tls_context
from tests.system.helpers import fails, logs, pulled, run, waits_for
from tests.system.test_grpc import Service, open_channel
from tools.cluster import BIN, finish, start


@pytest.fixture
def ours(tmp_path):
    return certs(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return certs(tmp_path / "theirs")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def served_certificate(daemon, folder):
    """What a new connection is shown."""
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection(("127.0.0.1", int(daemon.address.split(":")[1]))) as plain,
        context.wrap_socket(plain, server_hostname="rdmad") as secure,
    ):
        return ssl.DER_cert_to_PEM_cert(secure.getpeercert(binary_form=True))


def launch_joining(cluster, name, host, *flags):
    return cluster.launch(name, "--listen=127.0.0.1:0", "--join", host.address, *flags)


def presenting(daemon, trusted, identity):
    """A channel to the control port."""
    files = contents(identity) if identity else {}
    credentials = grpc.ssl_channel_credentials(
        contents(trusted)["ca.crt"], files.get("tls.key"), files.get("tls.crt")
    )
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "rdmad")]
    return grpc.secure_channel(daemon.address, credentials, options)


def call_as_peer(daemon, channel, **body):
    with channel, open_channel(f"unix:{daemon.socket}") as schema:
        peer = Service(channel, schema, "rdmad.wire.Peer")
        fields = {"protocol": 5, "cluster": "default", "encryption": "ENCRYPT_TCP"}
        fields |= {"from": {"node": "x"}, "to": {"node": daemon.name}, **body}
        return peer.send("Call", peer.message("rdmad.wire.Request", **fields))


def test_certs_makes_private_keys_and_overwrites_nothing(tmp_path):
    folder = tmp_path / "a" / "b é"
    report = finish(start("rdmactl", "certs", folder, "--days=30", "--json"))
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert modes == {"ca.crt": 0o644, "ca.key": 0o600, "tls.crt": 0o644, "tls.key": 0o600}
    assert (report["folder"], set(report["files"])) == (str(folder), set(modes))
    assert report["expires"].startswith(
        tuple(time.strftime("%F", time.gmtime(time.time() + 30 * 86400 - s)) for s in (0, 60))
    )
    assert "OK" in openssl("verify", "-x509_strict", "-CAfile", "ca.crt", "tls.crt", cwd=folder)

    (folder / "ca.crt").unlink()
    before = contents(folder)
    with fails("ca.key", "exists already", "--renew"):
        certs(folder)
    assert contents(folder) == before


def test_certs_renews_only_from_the_right_ca(ours, theirs, tmp_path):
    before = contents(ours)
    (ours / "tls.key").chmod(0o640)
    after = contents(certs(ours, "--renew"))
    assert {name for name in after if after[name] != before.get(name)} == {"tls.crt", "tls.key"}
    assert stat.S_IMODE((ours / "tls.key").stat().st_mode) == 0o640
    assert "OK" in openssl("verify", "-CAfile", "ca.crt", "tls.crt", cwd=ours)

    shutil.copy(theirs / "ca.key", ours)
    with fails("ca.key is not the key of ca.crt"):
        certs(ours, "--renew")
    with fails("cannot read ca.key"):
        certs(tmp_path / "empty", "--renew")
    for days in ("0", "-1", "3651", "x"):
        assert run("rdmactl", "certs", tmp_path / "new", f"--days={days}")[0] == 2


def test_one_certificate_serves_nodes_of_any_name_and_address(cluster, ours, model, model_file):
    (ours / "ca.key").unlink()
    reader = cluster.node("reader", "--tls-dir", ours, "--listen=localhost:0")
    trainer = cluster.node("trainer", "--listen=127.0.0.3:0", RDMAD_TLS_DIR=str(ours))
    trainer.ctl("push", "policy", model_file)
    assert pulled(reader) == model
    assert served_certificate(reader, ours) == (ours / "tls.crt").read_text()


def test_tls_allows_listening_off_loopback(cluster, ours):
    flags = ["--listen=0.0.0.0:0", "--advertise=127.0.0.1", "--tls-dir", ours]
    daemon = cluster.alone("open", *flags)
    assert served_certificate(daemon, ours) == (ours / "tls.crt").read_text()


def test_a_thread_that_is_still_connecting_cannot_crash_the_exit(cluster, ours):
    library = str(BIN / "liblate_openssl.so")
    daemon = cluster.node("late", "--tls-dir", ours, LD_PRELOAD=library)
    assert daemon.stop() == 0
    assert "OpenSSL works at exit" in daemon.log.read_text()


def test_bad_files_stop_the_start_and_are_named(ours, theirs, tmp_path):
    def changed(name, data):
        folder = shutil.copytree(ours, tmp_path / f"case-{len(list(tmp_path.iterdir()))}")
        (folder / name).unlink()
        if data is not None:
            (folder / name).write_bytes(data)
        return folder

    good, other = contents(ours), contents(theirs)
    locked = openssl("pkey", "-in", ours / "tls.key", "-aes128", "-passout", "pass:secret")
    pipe = changed("tls.crt", None)
    os.mkfifo(pipe / "tls.crt")
    for folder, phrase in [
        (tmp_path / "absent", "cannot read ca.crt: No such file"),
        (changed("tls.key", None), "cannot read tls.key: No such file"),
        (changed("tls.key", b""), "tls.key is empty"),
        (changed("tls.key", other["tls.key"]), "tls.key is not the key of tls.crt"),
        (changed("tls.key", locked.encode()), "has a passphrase"),
        (changed("tls.crt", good["tls.crt"][:300]), "tls.crt is cut short"),
        (pipe, "tls.crt is cut short"),
        (changed("ca.crt", good["ca.crt"] + other["ca.crt"][:300]), "ca.crt is cut short"),
        (changed("ca.crt", other["ca.crt"]), "tls.crt is not vouched for by ca.crt"),
        (issue(ours, tmp_path / "old", seconds=(-600, -60)), "tls.crt expired at 2"),
        (issue(ours, tmp_path / "early", seconds=(600, 900)), "clock may be wrong"),
        (issue(ours, tmp_path / "named", names="DNS:node-0"), "lacks the DNS name 'rdmad'"),
        (issue(ours, tmp_path / "server", uses="serverAuth"), "serverAuth and clientAuth"),
    ]:
        flags = ["--listen=127.0.0.1:0", "--tls-dir", folder, "--socket=/proc/none/socket"]
        status, _, errors = run("rdmad", *flags)
        assert status == 1
        for expected in (phrase, str(folder), "rdmactl certs"):
            assert expected in errors


def test_peers_that_do_not_match_are_told_why(cluster, ours, theirs, tmp_path):
    secure = cluster.node("secure", "--tls-dir", ours)
    plain = cluster.alone("plain", "--listen=127.0.0.1:0")
    hopeful = shutil.copytree(theirs, tmp_path / "hopeful")  # It trusts, and is not trusted.
    (hopeful / "ca.crt").write_bytes(contents(ours)["ca.crt"] + contents(theirs)["ca.crt"])
    for daemon, phrase in [
        (launch_joining(cluster, "a", secure), "if it uses TLS, give this node --tls-dir"),
        (launch_joining(cluster, "b", plain, "--tls-dir", ours), "it does not speak TLS"),
        (launch_joining(cluster, "c", secure, "--tls-dir", theirs), "a CA that ca.crt does not"),
        (launch_joining(cluster, "d", secure, "--tls-dir", hopeful), "trusts the CA of tls.crt"),
    ]:
        waits_for(daemon, phrase)
    assert secure.ctl("peers") == plain.ctl("peers") == {"peers": []}


def test_the_control_port_answers_only_a_certificate_from_the_ca(cluster, ours, theirs, tmp_path):
    daemon = cluster.node("holder", "--tls-dir", ours)
    expired = issue(ours, tmp_path / "old", seconds=(-600, -60))
    strangers = [presenting(daemon, ours, identity) for identity in (None, theirs, expired)]
    for channel in [open_channel(daemon.address), *strangers]:
        with pytest.raises(grpc.RpcError) as refusal:
            call_as_peer(daemon, channel, hello={})
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    assert call_as_peer(daemon, presenting(daemon, ours, ours), hello={}).ports.node == "holder"


def test_the_data_port_serves_only_live_keys_and_only_under_tls(cluster, ours):
    daemon = cluster.node("holder", "--tls-dir", ours)
    port = data_address(daemon)

    def new_key():
        """For a test pattern. It ends the one before."""
        request = {"holder_port": "tcp", "reader_port": "tcp", "reader_address": b"tcp"}
        channel = presenting(daemon, ours, ours)
        pattern = call_as_peer(daemon, channel, connect=request).connected.probe
        return pattern.address, pattern.key

    address, key = new_key()
    with connect(port) as clear, contextlib.suppress(ConnectionResetError):
        assert not ask(clear, address, key).startswith((GRANTED, REFUSED))

    with connect(port, tls_context(ours, ours)) as link:
        assert link.version() == "TLSv1.3"
        granted = ask(link, address, key)  # The pattern is this daemon's own.
        assert (granted[:8], len(granted), any(granted[8:])) == (GRANTED, 8 + 64, True)
        assert ask(link, address, key) == granted
        guesses = [(0, 0), (address, 0), (0, key), (key, address)]
        guesses += [(address ^ 1 << bit, key) for bit in range(64)]
        guesses += [(address, key ^ 1 << bit) for bit in range(64)]
        assert {ask(link, *guess) for guess in guesses} == {REFUSED}

        halves = [half for _ in range(5) for half in new_key()]
        assert len({address, key, *halves}) == 12
        assert ask(link, address, key) == REFUSED


def test_a_renewal_is_taken_up_and_a_broken_update_is_not(cluster, ours, tmp_path):
    live = shutil.copytree(ours, tmp_path / "live")
    daemon = cluster.node("host", "--tls-dir", live)
    first = (ours / "tls.crt").read_text()
    renewed = contents(certs(shutil.copytree(ours, tmp_path / "renewed"), "--renew"))
    for name, data, phrase in [
        ("tls.key", renewed["tls.key"], "tls.key is not the key of tls.crt"),
        ("tls.crt", renewed["tls.crt"][:200], "tls.crt is cut short"),
    ]:
        (live / name).write_bytes(data)
        logs(daemon, phrase)
        assert served_certificate(daemon, ours) == first
    assert "keeping the certificates from before" in daemon.log.read_text()

    (live / "tls.crt").write_bytes(renewed["tls.crt"])
    logs(daemon, "loaded new certificates")
    assert served_certificate(daemon, ours) == renewed["tls.crt"].decode()


def test_a_mounted_secret_can_move_a_cluster_to_a_new_ca(cluster, ours, theirs, tmp_path, puppet):
    secret = tmp_path / "secret"
    secret.mkdir()
    for name in NODE_FILES:
        (secret / name).symlink_to(f"..data/{name}")

    def mount(step, identity, *trusted):  # As the kubelet does it.
        folder = shutil.copytree(identity, secret / f"..{step}")
        (folder / "ca.crt").write_bytes(b"".join(contents(ca)["ca.crt"] for ca in trusted))
        (secret / "..next").symlink_to(folder.name)
        (secret / "..next").replace(secret / "..data")
        shutil.rmtree(secret / f"..{step - 1}", ignore_errors=True)

    mount(0, ours, ours)
    nodes = [cluster.node(name, "--tls-dir", secret) for name in ("host", "trainer")]
    trainer, reader = puppet(nodes[1]), puppet(nodes[0])
    steps = [(ours, ours, theirs), (theirs, ours, theirs), (theirs, theirs)]
    for step, files in enumerate(steps, start=1):
        mount(step, *files)
        for node in nodes:
            logs(node, "loaded new certificates", times=step)
        trainer.publish(step)
        assert reader.pull(step) == str(step)

    newcomer = cluster.node("newcomer", "--tls-dir", theirs)
    assert puppet(newcomer).pull(3) == "3"  # The old nodes serve with the new files,
    puppet(newcomer, RDMAD_RUN="new").publish(4)
    assert reader.pull(4) == "4 new"  # and call with them.
    waits_for(launch_joining(cluster, "late", nodes[0], "--tls-dir", ours), "a CA that ca.crt")


def test_expiry_is_foretold_then_explained_and_a_renewal_heals_it(cluster, ours, tmp_path):
    host = cluster.node("host", "--tls-dir", ours)
    host.process.send_signal(signal.SIGSTOP)  # So that it never sees the certificate in date.
    brief = issue(ours, tmp_path / "brief", seconds=(-600, 5))
    daemon = launch_joining(cluster, "brief", host, "--tls-dir", brief)
    logs(daemon, "the certificate expires at")
    logs(daemon, "expired at")
    host.process.send_signal(signal.SIGCONT)
    waits_for(daemon, "this node's certificate")
    assert host.ctl("peers") == {"peers": []}

    shutil.copy(ours / "ca.key", brief)
    certs(brief, "--renew")
    daemon.wait_ready()


def test_a_node_that_takes_up_a_strangers_certificate_is_not_ready(cluster, ours, theirs, tmp_path):
    live = shutil.copytree(ours, tmp_path / "live")
    cluster.node("host", "--tls-dir", ours)
    node = cluster.node("node", "--tls-dir", live)
    shutil.copytree(theirs, live, dirs_exist_ok=True)
    waits_for(node, "a CA that ca.crt does not have")
    shutil.copytree(ours, live, dirs_exist_ok=True)
    node.wait_ready()


def test_a_silent_caller_holds_up_nobody(cluster, ours, model, model_file):  # ALONE
    host = cluster.node("host", "--tls-dir", ours)
    address = ("127.0.0.1", int(host.address.split(":")[1]))
    with socket.create_connection(address) as silent, socket.create_connection(address) as noisy:
        silent.sendall(b"\x16\x03\x01\x02\x00\x01")  # The start of a handshake.
        noisy.sendall(bytes(range(256)) * 16)
        host.ctl("push", "policy", model_file)
        assert pulled(cluster.node("reader", "--tls-dir", ours)) == model
        host.process.send_signal(signal.SIGTERM)
        assert host.process.wait(10) == 0


def test_doctor_with_no_daemon_uses_the_certificates_or_does_without(cluster, ours, tmp_path):
    peer = cluster.node("peer", "--tls-dir", ours)
    config = tmp_path / "rdmad.toml"
    config.write_text(f'listen = "0.0.0.0:0"\njoin = "{peer.address}"\ntls-dir = "{ours}"\n')

    def doctor(*flags):
        return finish(start("rdmactl", "doctor", "--json", "--socket", tmp_path / "none", *flags))

    report = doctor("--config", config, "--peer", peer.address)
    assert (report["daemon_running"], report["route"]["transport"]) == (False, "tcp")
    with fails("--tls-dir"):
        doctor("--peer", peer.address)

    (ours / "tls.key").unlink()
    assert doctor("--config", config)["ok"]
    with fails("cannot read tls.key"):
        doctor("--config", config, "--peer", peer.address)
