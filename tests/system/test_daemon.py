"""Starting, configuring, joining and stopping."""

import os
import re

import pytest

from tests.system.helpers import eventually, fails, pulled, run
from tools.cluster import ROOT, finish, start


def test_a_flag_beats_a_variable_which_beats_the_file(cluster, tmp_path):
    path = cluster.folder / "a %41 é.sock"
    config = tmp_path / "rdmad.toml"
    config.write_text(
        f'socket = "{path}"\nnode_name = "file"\nhost-memory = "1GiB"\nkeep = 3\n'
        'transports = ["tcp"]\nlisten = "127.0.0.1:0"\ninsecure = false\n',
        encoding="utf-8-sig",
        newline="\r\n",
    )
    variables = {"RDMAD_NODE_NAME": "variable", "RDMAD_HOST_MEMORY": "512M", "RDMAD_JOIN": ""}
    with start("rdmad", "--node-name=flag", RDMAD_CONFIG=str(config), **variables) as process:
        try:
            status = finish(
                start("rdmactl", "--json", "status", "--wait=30", RDMAD_SOCKET=str(path))
            )
            devices = finish(start("rdmactl", "devices", "--json", "--socket", path))["devices"]
        finally:
            process.terminate()
    assert (status["node"], status["memory"]["budget_bytes"]) == ("flag", 512 * 2**20)
    assert [(device["name"], device["usable"]) for device in devices] == [("tcp", True)]


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ('"8 GiB"', 8 * 2**30),
        ("8 GiB", 8 * 2**30),
        ("8gb  # For now.", 8 * 10**9),
        ("1.5G", 3 * 2**29),
    ],
)
def test_a_config_file_may_be_as_people_save_it(cluster, tmp_path, value, size):
    config = tmp_path / "rdmad.toml"
    text = f"host-memory = {value}\nlisten = 127.0.0.1:0\ntransports = tcp, verbs"
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    most = cluster.alone("greedy", "--host-memory=1000T").ctl("status")["memory"]["budget_bytes"]
    status = cluster.alone("solo", "--config", config).ctl("status")
    assert status["memory"]["budget_bytes"] == min(size, most)
    assert status["address"].startswith("127.0.0.1:")


def test_the_budget_stays_below_the_memory_limit(cluster):
    daemon = cluster.alone("greedy", "--host-memory=1000T")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert daemon.ctl("status")["memory"]["budget_bytes"] < machine
    assert "does not fit in the memory limit" in daemon.log.read_text()


@pytest.mark.parametrize(("who", "mode"), [("owner", 0o600), ("group", 0o660), ("all", 0o666)])
def test_socket_access_sets_the_mode_of_both_sockets(cluster, who, mode):
    cluster.alone("solo", "--socket-access", who)
    assert [path.stat().st_mode & 0o777 for path in cluster.folder.glob("*.sock*")] == [mode] * 2


@pytest.mark.parametrize(
    ("setting", "phrase"),
    [
        ("--listen=0.0.0.0:7450", "--tls-dir DIR, or add --insecure"),
        ("--listen=7450", "HOST:PORT"),
        ("--join=127.0.0.1:7450", "add --listen"),
        ("--join=etcd://127.0.0.1:1", "add --listen"),
        ("--join=etcd://127.0.0.1:1,,127.0.0.1:2", "etcd://HOST:PORT,HOST:PORT"),
        ("--join=etcd://127.0.0.1:1/cluster=x", "prefix"),
        ("--join=https://127.0.0.1:1", "write etcd://"),
        ("--etcd-tls-dir=/nonexistent", "add --join etcd://"),
        ("--host-memory=lots", "8GiB"),
        ("--host-memory=8", "give a unit"),
        ("--keep=0", "from 1 to"),
        ("--transports=tcp,pigeon", "'pigeon'"),
        ("--node-name=../x", "slash"),
        (f"--socket=/tmp/{'x' * 200}", "socket path"),
        ("--bogus", "--bogus"),
        ("--config=/nonexistent", "No such file"),
        ("--host-memroy=1G", "did you mean --host-memory?"),
        ("--metrics=127.0.0.1:0", "other than 0"),
        ("--socket-access=660", "owner, group or all"),
        ("keep = 1\nkep = 2", "line 2, key 'kep': there is no such setting; did you mean keep?"),
        ("Host_Memory = '1G'", "did you mean host-memory?"),
        ("tls = 'certs'", "did you mean tls-dir?"),
        ("colour = 'red'", "see rdmad --help"),
        ("host-memory = '8GiB", "line 1"),
        ("keep = 1\nkeep = 2", "line 2"),
        ("[rdmad]\nkeep = 1", "[section]"),
        ("node_name = 'a'\nnode-name = 'b'", "twice"),
    ],
)
def test_bad_settings_exit_with_2(tmp_path, setting, phrase):
    if not setting.startswith("--"):
        (tmp_path / "rdmad.toml").write_text(setting)
        setting = f"--config={tmp_path / 'rdmad.toml'}"
    status, _, errors = run("rdmad", setting, RDMAD_SOCKET="/proc/none/socket")
    assert (status, phrase in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("page", "commands"),
    [
        ("configuration.md", [["rdmad"]]),
        (
            "cli.md",
            [
                ["rdmactl", name]
                for name in [
                    "push",
                    "pull",
                    "ls",
                    "rm",
                    "status",
                    "devices",
                    "peers",
                    "doctor",
                    "bench",
                    "certs",
                    "diff",
                    "top",
                    "timeline",
                ]
            ],
        ),
    ],
)
def test_every_flag_is_in_the_docs(page, commands):
    flags = {
        flag
        for command in commands
        for flag in re.findall(r"--[a-z-]+", run(*command, "--help")[1])
    }
    assert len(flags) > 8
    assert flags - {"--help"} <= set(re.findall(r"--[a-z-]+", (ROOT / "docs" / page).read_text()))


def test_nodes_may_start_in_any_order_with_one_join_flag(cluster, model, model_file):
    catalog = f"localhost:{cluster.reserve_port()}"
    early = cluster.launch("early", "--listen=127.0.0.1:0", "--join", catalog)
    with fails("cannot join the catalog", catalog):
        early.ctl("status", "--wait=2")
    with fails("cannot join the catalog"):
        early.ctl("ls")
    host = cluster.alone("host", "--listen", catalog, "--join", catalog)
    early.wait_ready()
    early.ctl("push", "policy", model_file)
    assert pulled(host) == model


def test_a_wrong_cluster_or_a_taken_name_is_refused(cluster):
    host = cluster.node("host")
    join = ["--listen=127.0.0.1:0", "--join", host.address]
    for daemon, phrase in [
        (cluster.launch("stranger", *join, "--cluster=other"), "--cluster"),
        (cluster.launch("twin", *join, "--node-name=host"), "--node-name"),
    ]:
        with fails(phrase):
            daemon.ctl("status", "--wait=2")
    assert host.ctl("peers") == {"peers": []}


def test_a_step_down_says_why(cluster):  # LOUD
    reader, _ = cluster.node("reader"), cluster.node("holder", "--transports=tcp")
    (peer,) = eventually(lambda: reader.ctl("peers")["peers"])
    assert (peer["node"], peer["transport"]) == ("holder", "tcp")
    assert "Not verbs: " in peer["fallback_cause"]
    assert peer["reason"].startswith("Using TCP (4 streams): ")
    assert peer["reason"] in reader.log.read_text()


def test_sigterm_ends_waiting_clients_and_removes_the_sockets(pair, tmp_path, puppet):
    host, leaving = pair
    reader = puppet(leaving)
    reader.do("stage 1 1000")
    reader.send("wait")
    assert leaving.stop() == 0
    assert list(leaving.socket.parent.glob(f"{leaving.socket.name}*")) == []
    with fails("daemon"):
        reader.answer()
    eventually(lambda: host.ctl("peers")["peers"] == [], seconds=15)


def test_sigterm_under_traffic_is_clean(pair, puppet):
    host, other = pair
    for _ in range(5):
        clients = [puppet(daemon, rows=300) for daemon in pair]
        for _ in range(300):
            clients[0].send("stage 0 1\ninstall\nrelease")
        clients[1].publish(1)
        for daemon in (other, host):
            assert daemon.stop() == 0
        for daemon in (host, other):
            daemon.restart()
        for client in clients:
            client.kill()
