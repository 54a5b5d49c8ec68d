import json
import re
import socket

import pytest
import yaml

from tests.deploy.helpers import DEPLOY, get, series, tool, total, watched
from tests.hardware.lab import big_model, isolated_rails
from tests.system.helpers import Tap, eventually, fails, run
from tools import weights
from tools.cluster import ROOT

AWKWARD = 'naïve "x" \\ {y}="z"'


@pytest.fixture
def promtool():
    return tool("promtool", "prometheus/usr/bin/promtool")


@pytest.fixture
def nodes(cluster):
    """They would prefer verbs, which the trainer's node does not allow."""
    return watched(cluster, "reader"), watched(cluster, "trainer", "--transports=tcp")


def test_a_sync_is_counted(nodes, puppet, model_file, tmp_path):
    reader, trainer = nodes
    trainer.ctl("push", "policy", model_file)
    reader.ctl("pull", "policy", tmp_path / "out")
    with fails("timed out"):
        puppet(reader).pull(9, timeout=1)

    moved = reader.ctl("status")["bytes_received"]
    assert moved == trainer.bytes_sent() > 0
    assert total(reader, "received_bytes_total", transport="tcp", port="tcp") == moved
    assert total(trainer, "sent_bytes_total", transport="tcp") == moved
    assert total(trainer, "pushes_total", outcome="committed") == 1
    assert [total(reader, "pulls_total", outcome=o) for o in ("staged", "failed")] == [1, 1]
    assert total(trainer, "memory_used_bytes", device="host") >= moved
    phases = {trainer: "allocate snapshot commit", reader: "wait plan transfer install"}
    for daemon, names in phases.items():
        for phase in names.split():
            assert total(daemon, "phase_seconds_count", phase=phase) == 1, phase
            assert total(daemon, "phase_seconds_sum", phase=phase) > 0, phase
    cause = re.search(r"\[(\S+)\]", reader.ctl("peers")["peers"][0]["fallback_cause"])[1]
    assert total(reader, "fallbacks_total", to="tcp", cause=cause) == 1  # LOUD


def test_each_rail_has_its_own_bytes(cluster, lab):
    address = f"127.0.0.1:{cluster.reserve_port()}"
    trainer = lab.node("trainer", isolated_rails(1, 2))
    reader = lab.node("reader", isolated_rails(2, 2), "--metrics", address)
    reader.metrics = address
    rails = lab.sync(trainer, reader, big_model()).route["rails"]
    assert len(rails) == 2
    for rail in rails:
        counted = total(reader, "received_bytes_total", transport="verbs", port=rail["port"])
        assert counted == rail["bytes"] > 0
    assert series(reader, "fallbacks_total") == []


def test_damage_and_retries_are_counted(cluster, tmp_path):  # CHECKED
    reader, tap = watched(cluster, "reader", "--transports=tcp"), Tap(cluster, "trainer")
    try:
        tap.daemon.ctl("push", "policy", weights.save(tmp_path / "m.safetensors", big_model()))
        tap.arm(flips=1)
        reader.ctl("pull", "policy", tmp_path / "out")
    finally:
        tap.close()
    assert total(reader, "checksum_failures_total") == tap.flipped == 1
    assert total(reader, "retries_total", of="piece") >= 1


def test_lag_is_of_the_most_stale_reader_that_is_connected(nodes, puppet):
    trainer, fresh, stale = puppet(nodes[1]), puppet(nodes[0]), puppet(nodes[0])
    trainer.publish(1)
    stale.pull(1)
    for version in (2, 5):
        trainer.publish(version)
    fresh.pull(5)
    assert total(nodes[0], "version_lag", model="policy") == 4
    stale.kill()
    eventually(lambda: total(nodes[0], "version_lag") == 0)


def test_promtool_accepts_the_page_and_all_that_is_named_exists(nodes, puppet, promtool):
    reader, trainer = nodes
    puppet(trainer, RDMAD_NAMESPACE="a").publish(1)
    puppet(reader, RDMAD_NAMESPACE="a").pull(1)
    page = get(reader.metrics, "/metrics")[1]
    promtool("check", "metrics", input=page)
    series = set(re.findall(r"^rdmad_\w+", page, re.MULTILINE))
    for name in ("alerts.yaml", "dashboard.json"):
        named = set(re.findall(r"rdmad_\w+", (DEPLOY / "monitoring" / name).read_text()))
        assert len(named) > 8
        assert named <= series
    documented = set(re.findall(r"rdmad_\w+", (ROOT / "docs/monitoring.md").read_text()))
    assert documented == set(re.findall(r"^# TYPE (\w+)", page, re.MULTILINE))


def test_the_rules_fire_and_the_dashboards_queries_parse(promtool, tmp_path):
    promtool("check", "rules", DEPLOY / "monitoring/alerts.yaml")
    promtool("test", "rules", ROOT / "tests/deploy/alerts_test.yaml")
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    rules = [
        {"record": f"panel{panel['id']}{t['refId']}", "expr": re.sub(r"\$__\w+", "1m", t["expr"])}
        for panel in panels
        for t in panel["targets"]
    ]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "p", "rules": rules}]}))
    assert f"{len(rules)} rules found" in promtool("check", "rules", tmp_path / "panels.yaml")


def test_users_text_stays_text(cluster, model_file, promtool):
    daemon = watched(cluster, "solo", "--log-format=json", "--node-name", AWKWARD)
    page = get(daemon.metrics, "/metrics")[1]
    promtool("check", "metrics", input=page)
    assert f"node={json.dumps(AWKWARD, ensure_ascii=False)}" in page

    daemon.ctl("push", AWKWARD, model_file)
    other = cluster.launch("other", "--log-format=json", "--tls-dir", '/no\n"such"\x1b[31m')
    assert other.process.wait(30) == 1
    lines = [json.loads(line) for d in (daemon, other) for line in d.log.read_text().splitlines()]
    assert {tuple(line) for line in lines} == {("time", "level", "message")}
    commit = f"committed version 1 of model '{AWKWARD}' in namespace 'default'"
    assert any(line["message"].startswith(commit) for line in lines)
    assert lines[-1]["level"] == "error"
    assert r'/no\u000a"such"\u001b' in lines[-1]["message"]


def test_a_node_that_cannot_join_is_healthy_and_not_ready(cluster):
    address, catalog = (f"127.0.0.1:{cluster.reserve_port()}" for _ in range(2))
    flags = ["--listen=127.0.0.1:0", "--join", catalog, "--metrics", address]
    early = cluster.launch("early", *flags)
    with fails("cannot join"):
        early.ctl("status", "--wait=2")
    assert get(address, "/healthz") == (200, "ok\n")
    code, why = get(address, "/readyz")
    assert (code, "cannot join the catalog" in why) == (503, True)
    cluster.alone("host", "--listen", catalog)
    eventually(lambda: get(address, "/readyz")[0] == 200)


def test_the_port_may_be_on_ipv6(cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("loopback has no IPv6")
    address = f"[::1]:{cluster.reserve_port()}"
    cluster.alone("solo", "--metrics", address)
    assert get(address, "/readyz") == (200, "ok\n")


def test_the_port_serves_nothing_else_and_survives_nonsense(cluster):  # ALONE
    daemon = watched(cluster, "solo")
    assert get(daemon.metrics, "/../../etc/passwd")[0] == 404
    assert get(daemon.metrics, "/metrics", "PUT")[0] == 405
    assert get(daemon.metrics, "/metrics", "HEAD") == (200, "")
    host, port = daemon.metrics.split(":")
    for nonsense in (b"", b"\x00\xff" * 50, b"GET " + b"/" * 30_000, b"OPTIONS * HTTP/1.1\r\n\r\n"):
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(nonsense)
            assert get(daemon.metrics, "/healthz")[0] == 200

    flags = ["--metrics", daemon.metrics, "--socket", cluster.folder / "second.sock"]
    status, _, errors = run("rdmad", *flags)
    assert (status, "choose another --metrics" in errors) == (1, True)
