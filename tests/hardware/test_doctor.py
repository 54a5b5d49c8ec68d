import os
import re
import shutil
import subprocess

import pytest

from tests.hardware.lab import (
    by_name,
    codes,
    isolated_rails,
    one_roce,
    p4d,
    rails,
    ten_ports,
    twins,
)
from tests.system.helpers import fails, run, unless_sanitized
from tools.cluster import BIN, ROOT, clean_environment


def verdicts(report):
    return [(d["name"], d["usable"], d["findings"], d["tried"]) for d in report["devices"]]


@pytest.mark.parametrize("nics", [ten_ports, p4d, lambda _: []], ids=["ten_ports", "efa", "none"])
def test_without_a_daemon_it_gives_the_daemons_verdict(lab, nics):
    trainer, reader = lab.pair(nics)
    for flags in [], ["--peer", trainer.address]:
        status, alone = lab.doctor(reader.host, *flags)
        asked = reader.ctl("doctor", *flags)
        assert (status, alone["daemon_running"], asked["daemon_running"]) == (0, False, True)
        assert verdicts(alone) == verdicts(asked)
        assert alone["route"] == asked["route"]
    in_use = reader.ctl("peers")["peers"][0]
    assert (rails(in_use), in_use["reason"]) == (rails(asked["route"]), asked["route"]["reason"])
    assert [peer["node"] for peer in trainer.ctl("peers")["peers"]] == [
        "reader"
    ]  # It never joined.


def test_the_matrix_has_every_pair_and_leaves_the_rails_in_use_alone(lab):
    trainer, reader = lab.pair(ten_ports)
    lab.sync(trainer, reader)
    pairs = [
        p
        for p in reader.ctl("doctor", "--peer=trainer")["peer"]["pairs"]
        if p["transport"] == "verbs"
    ]
    assert len(pairs) == 100
    assert {(p["port"], p["peer_port"]) for p in pairs if p["usable"]} == twins(
        *(f"mlx5_{i}" for i in range(10) if i != 4)
    )
    assert sum(codes(pair) == {"no-arp-reply"} for pair in pairs) == 72
    assert len(lab.sync(trainer, reader).route["rails"]) == 8

    text = run("rdmactl", "doctor", "--socket", reader.socket, "--peer=trainer")[1]
    assert re.search(r"to mlx5_1:1 +a +USED +a +a +b +a", text)
    assert re.search(r"to mlx5_3:1 +a +a +a +ok +b", text)
    assert "a: no-arp-reply\nb: port-down" in text
    assert text.count("Fix: Between two rails") == 1


@pytest.mark.parametrize(
    ("fields", "code", "usable", "seen"),
    [
        ({"node": "missing"}, "device-node-missing", False, ("yes", "no", "no")),
        ({"node": "denied"}, "device-node-denied", False, ("yes", "no", "yes")),
        ({"in_sysfs": False}, "sysfs-missing", True, ("no", None, "yes")),
        ({"gids": []}, "no-address", False, ("yes", "/dev/infiniband/uverbs0", "yes")),
        ({"loopback": False}, "self-test-failed", False, ("yes", "/dev/infiniband/uverbs0", "yes")),
    ],
)
def test_each_difference_between_sysfs_dev_and_libibverbs_is_explained(
    lab, fields, code, usable, seen
):
    status, report = lab.doctor(lab.host(one_roce(1, **fields)), "--require=rdma")
    port = by_name(report)["mlx5_0:1"]
    assert not usable or "RoCE v2, GID 3" in port["detail"]  # Even with no sysfs.
    assert (port["usable"], codes(port)) == (usable, {code})
    assert tuple(port["facts"].get(k) for k in ("in_sysfs", "device_node", "in_verbs_list")) == seen
    assert (status, report["ok"], report["route"]["transport"]) == (
        (0, True, "verbs") if usable else (1, False, "tcp")
    )
    assert ("read 32" in port["tried"][-1]) == (code in ("sysfs-missing", "self-test-failed"))


def test_require_rdma_with_a_peer_is_about_that_peer(lab):
    trainer, reader = lab.pair(lambda node: one_roce(node, cut=node == 1))
    assert reader.ctl("doctor", "--require=rdma")["ok"]
    with fails("RDMA is required"):
        reader.ctl("doctor", "--require=rdma", "--peer", trainer.name)


def test_it_reads_the_daemons_settings_and_disturbs_nothing(lab, tmp_path):
    other = lab.node("other", [])
    config = tmp_path / "rdmad.toml"
    config.write_text(
        f'listen = "{other.address}"\njoin = "{other.address}"\nexclude-devices = ["mlx5_1"]\n'
    )
    host = lab.host(isolated_rails(1, 2))
    report = lab.doctor(host, "--config", config)[1]
    assert codes(by_name(report)["mlx5_1:1"]) == {"device-excluded"}
    assert other.ctl("peers")["peers"] == []
    assert len(host.log("create_qp")) == len(host.log("destroy_qp")) == 2

    status, report = lab.doctor(host, RDMAD_GID_INDEX="three")
    assert status == 1
    assert "RDMAD_GID_INDEX: 'three' is not a whole number" in report["error"]["message"]


def test_a_peer_that_is_not_there(lab, daemon):
    with fails("there is no peer 'nobody'", "rdmactl peers"):
        daemon.ctl("doctor", "--peer=nobody")
    with fails("no daemon answers at 127.0.0.1:1"):
        daemon.ctl("bench", "--peer=127.0.0.1:1")
    assert (
        "give --peer its HOST:PORT" in lab.doctor(lab.host([]), "--peer=b")[1]["error"]["message"]
    )


def test_bench_measures_each_rail_of_each_transport(lab):
    store = f"--store={lab.cluster.folder}/store"
    trainer, reader = lab.pair(lambda node: isolated_rails(node, 2), store)
    reader.host.change("mlx5_1", bytes_per_second=20_000_000)
    measured = reader.ctl("bench", "--peer", trainer.name, "--seconds=0.05")["rails"]
    assert [rail["port"] for rail in measured] == ["mlx5_0:1", "mlx5_1:1", "tcp", "disk"]
    assert all(rail["bytes_per_second"] > 0 for rail in measured)
    assert measured[1]["bytes_per_second"] <= 20_000_000


@pytest.mark.skipif(
    os.geteuid() != 0, reason="only root can make a bare file system and drop to nobody"
)
@unless_sanitized("needs files that the bare root lacks")
def test_as_nobody_where_no_rdma_library_is_installed(cluster):
    root = cluster.folder / "root"
    for program in ("rdmad", "rdmactl"):
        linked = subprocess.check_output(["ldd", BIN / program], text=True)
        for source, target in [
            (BIN / program, program),
            *((p, p[1:]) for p in re.findall(r"/\S+", linked)),
        ]:
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, root / target)
    assert not [path for path in root.rglob("lib*") if re.search("verbs|rdma|fabric", path.name)]
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    command = [
        shutil.which("chroot", path="/usr/sbin:/usr/bin"),
        "--userspec=65534:65534",
        root,
        "/rdmactl",
        "doctor",
    ]
    environment = clean_environment(PATH="/", RDMAD_LIBFABRIC_PROVIDER="tcp")
    text = subprocess.check_output(command, text=True, env=environment)
    assert "libibverbs.so.1 did not load" in text
    assert "[libfabric-missing]" in text
    assert "Route: tcp" in text


def test_the_troubleshooting_page_has_every_code_and_no_other():
    source = (ROOT / "transports" / "finding.cc").read_text()
    known = set(re.findall(r'\{k\w+,\s+"([a-z-]+)",\s+k(?:Note|Warning|Error)', source))
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    assert len(known) > 50
    assert set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)) == known
