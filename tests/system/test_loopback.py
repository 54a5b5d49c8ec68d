"""Who may use the TCP ports of a daemon with no TLS, and which addresses they are on."""

import contextlib
import os
import socket
import subprocess

import pytest

from tests.deploy.helpers import get
from tests.system import without_sockets
from tests.system.helpers import Tap, fails, logs, pulled, waits_for
from tools.cluster import finish, start

OTHER = 61001
AS_OTHER = ["setpriv", f"--reuid={OTHER}", f"--regid={OTHER}", "--clear-groups"]
NETLINK_SOCK_DIAG = 4
WAYS_OUT = "--tls-dir, or --insecure"
OPENINGS = {
    "control": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0",
    "data": b"\0rdmadv2" + bytes(32),
}

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def skip_without_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("loopback has no IPv6")


@pytest.fixture(params=["127.0.0.1", "[::1]"])
def host(request):
    if ":" in request.param:
        skip_without_ipv6()
    return request.param


@pytest.fixture
def cluster(cluster):
    cluster.folder.chmod(0o777)
    return cluster


def socket_of(uid, host):
    own = os.geteuid()
    os.seteuid(uid)
    try:
        return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    finally:
        os.seteuid(own)


def squat(host, port):
    """Listens there as another user."""
    server = socket_of(OTHER, host)
    server.settimeout(30)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind((host.strip("[]"), port))
    server.listen()
    return server


def launch(cluster, name, host, *flags, launcher=()):
    ports = {"control": cluster.reserve_port(), "data": cluster.reserve_port()}
    where = [f"--listen={host}:{ports['control']}", f"--data-port={ports['data']}"]
    daemon = cluster.launch(name, *where, "--transports=tcp", *flags, launcher=launcher)
    daemon.ports = ports
    return daemon


def ready(daemon):
    daemon.wait_ready()
    return daemon


def call(host, daemon, port, uid):
    connection = socket_of(uid, host)
    connection.settimeout(30)
    connection.connect((host.strip("[]"), daemon.ports[port]))
    with contextlib.suppress(ConnectionError):
        connection.sendall(OPENINGS[port])
    return connection


def is_answered(connection):
    with connection, contextlib.suppress(ConnectionError):
        return connection.recv(1) != b""
    return False


def test_nodes_of_one_user_sync(cluster, host, model, model_file):
    holder = ready(launch(cluster, "holder", host))
    holder.ctl("push", "policy", model_file)
    assert pulled(ready(launch(cluster, "reader", host, "--join", holder.address))) == model
    assert "refused" not in holder.log.read_text()


@needs_root
@pytest.mark.parametrize("port", OPENINGS)
def test_a_port_answers_only_its_own_user_and_logs_others_once(cluster, host, port):
    daemon = ready(launch(cluster, "owner", host, launcher=AS_OTHER))
    assert is_answered(call(host, daemon, port, OTHER))
    for stranger in (0, OTHER + 1) * 10:
        assert not is_answered(call(host, daemon, port, stranger))
    for stranger in (0, OTHER + 1):
        line = f"to the {port} port: it belongs to another user, uid {stranger},"
        assert daemon.log.read_text().count(line) == 1


@needs_root
@pytest.mark.parametrize("flags", [[], ["--insecure"]], ids=["default", "insecure"])
def test_another_users_daemon_cannot_join_and_is_told_why(cluster, host, model_file, flags):
    owner = ready(launch(cluster, "owner", host))
    other = launch(cluster, "other", host, "--join", owner.address, *flags, launcher=AS_OTHER)
    waits_for(other, "another user, uid 0")
    for command in (["pull", "policy", cluster.folder / "out"], ["push", "policy", model_file]):
        with fails("cannot join", WAYS_OUT):
            other.ctl(*command, "--timeout=3600")  # It does not wait for what will not come.
    logs(owner, f"another user, uid {OTHER}")
    assert owner.ctl("peers") == {"peers": []}


@needs_root
def test_insecure_lets_users_share_and_metrics_are_for_anyone(cluster, model, model_file):
    metrics = f"127.0.0.1:{cluster.reserve_port()}"
    ready(launch(cluster, "private", "127.0.0.1", "--metrics", metrics, launcher=AS_OTHER))
    assert get(metrics, "/metrics")[0] == 200

    theirs = ready(launch(cluster, "theirs", "127.0.0.1", "--insecure", launcher=AS_OTHER))
    theirs.ctl("push", "policy", model_file)
    ours = ready(launch(cluster, "ours", "127.0.0.1", "--insecure", "--join", theirs.address))
    assert pulled(ours) == model


@needs_root
def test_a_port_that_another_user_takes_over_gets_no_byte(cluster, host):
    catalog = ready(launch(cluster, "catalog", host))
    node = ready(launch(cluster, "node", host, "--join", catalog.address))
    catalog.kill()
    with squat(host, catalog.ports["control"]) as squatter:
        waits_for(node, f"another user, uid {OTHER}")
        assert not is_answered(squatter.accept()[0])
    catalog.restart()
    node.wait_ready()


@needs_root
def test_weights_are_not_read_from_another_users_data_port(cluster, model_file):
    reader = cluster.node("reader", "--transports=tcp")
    tap = Tap(cluster, "trainer")
    with contextlib.closing(tap):
        tap.daemon.ctl("push", "policy", model_file)
        tap.close_data_port()
        port = int(tap.daemon.flags[tap.daemon.flags.index("--data-port") + 1])
        with squat("127.0.0.2", port) as squatter:
            with fails(f"another user, uid {OTHER}"):
                pulled(reader, "--timeout=5")
            assert not is_answered(squatter.accept()[0])


def test_another_host_is_not_called(cluster):
    """In a network of its own, which has no way out."""
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"], check=False).returncode != 0:
        pytest.skip("this user may not make namespaces")
    launcher = [*isolated, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    node = launch(cluster, "node", "127.0.0.1", "--join=192.0.2.1:7450", launcher=launcher)
    waits_for(node, "it is not on this host")


@needs_root
def test_a_user_namespace_does_not_hide_other_users(cluster):
    if subprocess.run(["unshare", "--user", "true"], check=False).returncode != 0:
        pytest.skip("user namespaces are turned off")
    inside = ready(launch(cluster, "inside", "127.0.0.1", launcher=["unshare", "--map-root-user"]))
    assert is_answered(call("127.0.0.1", inside, "control", 0))
    assert not is_answered(call("127.0.0.1", inside, "control", OTHER))

    blind = launch(cluster, "blind", "127.0.0.1", launcher=["unshare", "--map-user=65534"])
    assert blind.process.wait(30) == 1
    assert "shows other users as uid 65534" in blind.log.read_text()


def test_without_sock_diag_it_names_the_ways_out(cluster):
    launcher = without_sockets.launcher(socket.AF_NETLINK, NETLINK_SOCK_DIAG)
    daemon = launch(cluster, "closed", "127.0.0.1", launcher=launcher)
    assert daemon.process.wait(30) == 1
    assert "sock_diag" in daemon.log.read_text()
    assert WAYS_OUT in daemon.log.read_text()
    ready(launch(cluster, "open", "127.0.0.1", "--insecure", launcher=launcher))


@pytest.mark.parametrize("has_ipv6", [True, False], ids=["dual-stack", "no-ipv6"])
@pytest.mark.parametrize("name", ["0.0.0.0", "[::]", "localhost"])
def test_the_control_port_is_on_every_address_that_it_can_be(cluster, tmp_path, name, has_ipv6):
    addresses = {"127.0.0.1", "::1"}
    if name == "localhost":
        addresses = {info[4][0] for info in socket.getaddrinfo(name, 0)}
    if has_ipv6:
        skip_without_ipv6()
    else:
        addresses.discard("::1")
    finish(start("rdmactl", "certs", tmp_path / "certs", "--json"))
    port = cluster.reserve_port()
    flags = [f"--listen={name}:{port}", "--advertise=127.0.0.1", "--tls-dir", tmp_path / "certs"]
    flags += ["--transports=disk", "--store", tmp_path / "store"]
    launcher = () if has_ipv6 else without_sockets.launcher(socket.AF_INET6, 0)
    ready(cluster.launch("node", *flags, launcher=launcher))
    for address in addresses:
        socket.create_connection((address, port)).close()
