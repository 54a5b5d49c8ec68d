"""One command line works on any host that its peers can reach, and the rest say why not."""

import json
import signal
import subprocess
import sys

import pytest

from tests.needs import missing
from tests.system import etcd
from tests.system.helpers import eventually, logs, pulled, run, waits_for
from tests.system.namespaces import Lan

PORT = 7450
DOCKER = "172.17.0.1/16"


@pytest.fixture
def lan(cluster):
    with Lan(cluster) as made:
        yield made


@pytest.fixture
def start(cluster):
    """Starts the README's command line on each host."""
    certs = cluster.folder / "certs"
    assert run("rdmactl", "certs", certs)[0] == 0

    def launch(*hosts, flags=(), join=f"node-0:{PORT}", wait=True):
        line = ["--listen", f"0.0.0.0:{PORT}", "--join", join, "--tls-dir", certs, *flags]
        daemons = [host.launch(*line) for host in hosts]
        for daemon in daemons if wait else []:
            daemon.wait_ready()
        return daemons

    return launch


@pytest.fixture
def exchange(model, model_file):
    def both_ways(first, second, label="policy"):
        for source, reader in [(first, second), (second, first)]:
            name = f"{label}-{source.name}"
            source.ctl("push", name, model_file)
            assert pulled(reader, "--timeout=30", name=name) == model

    return both_ways


def status(daemon):
    """Also of a node that is not ready."""
    return json.loads(run("rdmactl", "status", "--json", "--socket", daemon.socket)[1])


def address(daemon):
    return status(daemon)["address"]


def plain_hosts(lan, count):
    hosts = [lan.host(f"node-{i}", f"10.0.0.{i + 1}/24") for i in range(count)]
    for host in hosts:
        host.resolve({"node-0": "10.0.0.1"})
    return hosts


def docker_hosts(lan, addresses):
    """Debian hosts whose first interface is a bridge that leads nowhere."""
    hosts = [lan.host(f"node-{i}") for i in range(len(addresses))]
    for host, own in zip(hosts, addresses, strict=True):
        host.plug("docker0", DOCKER, switch=f"in-{host.name}")
        host.plug("eth0", own)
        host.resolve({"node-0": addresses[0].split("/")[0], host.name: "127.0.1.1"})
    return hosts


def start_etcd(host, *ips):
    if not etcd.PROGRAM.exists():
        missing("no etcd; ./dev test unpacks it")
    urls = ",".join(f"http://{ip}:2379" for ip in ips)
    host.spawn(
        *[etcd.PROGRAM, f"--data-dir={host.folder / 'etcd'}"],
        *[f"--listen-client-urls={urls}", f"--advertise-client-urls={urls}"],
        stderr=subprocess.DEVNULL,
        env={"ETCD_UNSUPPORTED_ARCH": "arm64", "PATH": "/usr/bin:/bin"},
    )


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        (["10.0.0.1/24", "10.0.0.2/24"], ["10.0.0.1", "10.0.0.2"]),
        (["fd00::1/64", "fd00::2/64"], ["[fd00::1]", "[fd00::2]"]),
    ],
    ids=["ipv4", "ipv6"],
)
def test_hosts_with_a_docker_bridge_and_debians_names(lan, start, exchange, addresses, expected):
    daemons = start(*docker_hosts(lan, addresses))
    exchange(*daemons)
    assert list(map(address, daemons)) == [f"{host}:{PORT}" for host in expected]
    route = daemons[0].ctl("doctor", "--peer=node-1")["route"]
    assert (route["transport"], route["rails"][0]["usable"]) == ("tcp", True)


def test_a_dual_stack_host_takes_the_address_that_all_can_reach(lan, start, exchange):
    hosts = [lan.host(f"node-{i}", f"10.0.0.{i + 1}/24", f"fd00::{i + 1}/64") for i in range(2)]
    hosts.append(lan.host("node-2", "fd00::3/64"))
    for host in hosts:
        host.resolve({"node-0": "fd00::1" if host is hosts[2] else "10.0.0.1"})
    first, second = start(*hosts[:2])
    assert address(second) == f"10.0.0.2:{PORT}"
    (third,) = start(hosts[2])
    eventually(lambda: address(first) == f"[fd00::1]:{PORT}")
    eventually(lambda: address(second) == f"[fd00::2]:{PORT}")
    exchange(second, third)


def test_a_name_that_resolves_only_after_the_start(lan, start, exchange):
    hosts = docker_hosts(lan, ["10.0.0.1/24", "10.0.0.2/24"])
    for host in hosts:
        host.resolve({})
    daemons = start(*hosts, wait=False)
    for daemon in daemons:
        waits_for(daemon, "cannot join the catalog")
    for host in hosts:
        host.resolve({"node-0": "10.0.0.1"})
    for daemon in daemons:
        daemon.wait_ready()
    exchange(*daemons)


def test_etcd_on_a_network_that_does_not_join_the_nodes(lan, start, exchange):
    """Each first gives the address from which it reaches etcd, so neither can ask the other."""
    server = lan.host("server")
    hosts = [lan.host(f"node-{i}", f"10.0.0.{i + 1}/24") for i in range(2)]
    for i, host in enumerate(hosts):
        server.plug(f"eth{i}", f"10.{i + 1}.0.1/24", switch=f"admin{i}")
        host.plug("eth1", f"10.{i + 1}.0.2/24", switch=f"admin{i}")
        host.resolve({"etcd": f"10.{i + 1}.0.1"})
    start_etcd(server, "10.1.0.1", "10.2.0.1")
    daemons = start(*hosts, join="etcd://etcd:2379", flags=["--insecure"])
    eventually(lambda: list(map(address, daemons)) == [f"10.0.0.{i}:{PORT}" for i in (1, 2)])
    exchange(*daemons)


def test_a_node_behind_nat_takes_the_address_that_it_is_seen_at(lan, start, exchange):
    outside, gateway = lan.host("node-0", "10.0.0.1/24"), lan.host("gateway", "10.0.0.2/24")
    inside = lan.host("node-1")
    gateway.plug("eth1", "10.1.0.1/24", switch="inside")
    inside.plug("eth0", "10.1.0.2/24", switch="inside")
    outside.resolve({"node-0": "10.0.0.1"})
    inside.resolve({"node-0": "10.1.0.1"})
    for port in (PORT, PORT + 1):
        gateway.forward(("10.0.0.2", port), ("10.1.0.2", port))
        gateway.forward(("10.1.0.1", port), ("10.0.0.1", port))
    daemons = start(outside, inside, flags=["--data-port", PORT + 1])
    eventually(lambda: list(map(address, daemons)) == [f"node-0:{PORT}", f"10.0.0.2:{PORT}"])
    exchange(*daemons)


def test_an_address_that_changes_is_corrected(lan, start, exchange):
    hosts = plain_hosts(lan, 2)
    daemons = start(*hosts)
    exchange(*daemons, "before")
    hosts[1].remove_address("10.0.0.2/24")
    hosts[1].add_address("10.0.0.9/24")
    eventually(lambda: address(daemons[1]) == f"10.0.0.9:{PORT}", seconds=60)
    logs(daemons[1], f"address is now 10.0.0.9:{PORT}, not 10.0.0.2:{PORT}")
    eventually(
        lambda: [p["address"] for p in daemons[0].ctl("peers")["peers"]] == [address(daemons[1])]
    )
    exchange(*daemons, "after")


def readyz(host):
    script = (
        "import http.client; c = http.client.HTTPConnection('127.0.0.1', 9450);"
        "c.request('GET', '/readyz'); r = c.getresponse(); print(r.status, r.read().decode())"
    )
    return host.run(f'{sys.executable} -c "{script}"')


@pytest.mark.parametrize(
    ("advertised", "cause"),
    [
        ("127.0.0.1", f"node 'node-0' reached itself at '127.0.0.1:{PORT}', not node 'node-2'"),
        ("10.0.0.2", f"the daemon at '10.0.0.2:{PORT}' is node 'node-1', not node 'node-2'"),
    ],
    ids=["loopback", "another-node"],
)
def test_a_wrong_advertise_makes_only_that_node_not_ready(lan, start, advertised, cause):
    hosts = plain_hosts(lan, 3)
    healthy = start(*hosts[:2])
    flags = ["--advertise", advertised, "--metrics=127.0.0.1:9450"]
    (wrong,) = start(hosts[2], flags=flags, wait=False)
    complaint = f"nodes 'node-0', 'node-1' cannot reach this node at {advertised}:{PORT}"
    waits_for(wrong, complaint)
    said = readyz(hosts[2])
    for phrase in ("503", complaint, cause, "correct --advertise", "[address-unreachable]"):
        assert phrase in said
    assert wrong.ctl("doctor")["address_finding"]["code"] == "address-unreachable"

    code, _, errors = run("rdmactl", "doctor", "--peer=node-2", "--socket", healthy[0].socket)
    assert code == 1
    assert cause in errors
    assert [status(daemon)["ready"] for daemon in healthy] == [True, True]


def test_a_firewall_makes_a_node_not_ready_until_it_opens(lan, start, exchange):
    hosts = plain_hosts(lan, 2)
    hosts[0].block("10.0.0.2", PORT)
    (host,) = start(hosts[0])
    (walled,) = start(hosts[1], wait=False)
    waits_for(walled, f"node 'node-0' cannot reach this node at 10.0.0.2:{PORT}")
    assert status(host)["ready"]
    hosts[0].unblock("10.0.0.2", PORT)
    walled.wait_ready()
    assert status(walled)["address_finding"] is None
    exchange(host, walled)


def test_nodes_that_reach_only_etcd_are_not_ready(lan, start):
    server, *hosts = plain_hosts(lan, 3)
    hosts[0].block("10.0.0.3")
    hosts[1].block("10.0.0.2")
    start_etcd(server, "10.0.0.1")
    for daemon in start(*hosts, join="etcd://10.0.0.1:2379", flags=["--insecure"]):
        why = eventually(lambda daemon=daemon: status(daemon)["waiting_for"], seconds=60)
        assert f"no peer reaches this node at {daemon.address}, and it cannot reach node" in why


def test_peers_does_not_vouch_for_a_node_that_is_stopped_or_cut_off(lan, start):
    hosts = plain_hosts(lan, 4)
    _, asker, stopped, cut = start(*hosts)

    def routes():
        return {peer["node"]: peer for peer in asker.ctl("peers")["peers"]}

    eventually(lambda: [route["transport"] for route in routes().values()] == ["tcp"] * 3)
    hosts[1].block("10.0.0.4")
    stopped.process.send_signal(signal.SIGSTOP)
    found = routes()
    assert found["node-0"]["transport"] == "tcp"
    for daemon in (stopped, cut):
        route = found[daemon.name]
        assert (route["transport"], route["rails"]) == ("", [])
        assert [finding["code"] for finding in route["findings"]] == ["peer-unreachable"]
        assert route["address"] in route["reason"]
    assert status(asker)["ready"]
