"""The disk route and --persist, with real daemons and a real folder."""

import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.system.catalogs import versions
from tests.system.helpers import Tap, eventually, fails, pulled, run
from tests.system.stores import entries, push, stalling_disk, step
from tools import weights
from tools.cluster import finish

FORMAT_1 = Path(__file__).with_name("store_format_1")


@pytest.fixture
def disk_pair(cluster, store):
    flags = ["--transports=disk", "--store", store]
    return cluster.node("reader", *flags), cluster.node("trainer", *flags)


@pytest.fixture
def persisting(cluster, store):
    return cluster.alone("solo", "--store", store, "--persist")


@pytest.fixture
def small_disk(cluster):
    """A real file system of 8 MiB."""
    folder = cluster.folder / "small"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True, check=False).returncode != 0:
        pytest.skip("this user may not mount a file system")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def stalling(cluster, persist, stall):
    return cluster.alone("solo", *persist, **stalling_disk(stall)), stall


def bytes_read(daemon):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{daemon.process.pid}/io").read_text())[1])


def test_ranks_on_two_nodes_are_resharded_through_the_folder(
    cluster, disk_pair, store, model, model_file
):
    reader, trainer = disk_pair
    second = cluster.node("second", "--transports=disk", "--store", store)
    ranks = [
        node.start_ctl("push", "policy", model_file, f"--shard={rank}/3", "--split=*norm*=none")
        for rank, node in enumerate([trainer, second, second])
    ]
    for rank in ranks:
        finish(rank)
    assert not (store / "default").exists()  # Nothing is written until somebody needs it.
    reports = reader.ctl_ranks(2, "pull", "policy", cluster.folder / "out", "--split=*_proj*=1")
    for rank, report in enumerate(reports):
        expected = {name: t.chunk(int("_proj" in name), rank, 2) for name, t in model.items()}
        assert weights.load(Path(report["file"])) == expected
        assert report["bytes_by_transport"] == {"disk": weights.total_bytes(expected)}
    folder = Path(reader.ctl("ls")["versions"][0]["folder"])
    stored = [weights.load(file) for file in folder.glob("*.safetensors")]
    assert sum(map(weights.total_bytes, stored)) == weights.total_bytes(model)  # Replicas once.


def test_it_is_the_last_rung_when_a_firewall_blocks_tcp(cluster, store, model, model_file):  # LOUD
    reader = cluster.node("reader", "--store", store)
    tap = Tap(cluster, "trainer", "--transports=tcp,disk", "--store", store)
    try:
        tap.close_data_port()
        tap.daemon.ctl("push", "policy", model_file)
        assert pulled(reader) == model
        route = reader.ctl("peers")["peers"][0]
        assert route["transport"] == "disk"
        assert "[data-port-unreachable]" in route["fallback_cause"]
    finally:
        tap.close()


def test_two_folders_are_not_a_shared_one(cluster, model_file):  # LOUD
    reader, trainer = (
        cluster.node(name, "--transports=disk", "--store", cluster.folder / name) for name in "ab"
    )
    trainer.ctl("push", "policy", model_file)
    with fails("no transport reaches it", "[store-not-shared]"):
        pulled(reader)


def test_a_reader_reads_little_more_than_its_share(disk_pair):
    reader, trainer = disk_pair
    push(trainer, 1, hidden=1024)
    before = bytes_read(reader)
    share = weights.total_bytes(pulled(reader, "--shard=3/8"))
    assert share <= bytes_read(reader) - before < share + len(step(1)) * 2 * 2**16


def test_keep_retires_folders_and_rm_removes_them(disk_pair, store):
    reader, trainer = disk_pair
    for version in range(1, 5):
        push(trainer, version)
        assert pulled(reader) == step(version)
    eventually(lambda: entries(store) == ["version-3", "version-4"])
    push(trainer, 5)  # Nobody pulls this one.
    eventually(lambda: entries(store) == ["version-4"])
    reader.ctl("rm", "policy")
    assert entries(store) == []


@pytest.mark.parametrize(
    ("pattern", "damage", "phrase"),
    [
        ("*.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "fails its checksum"),
        ("*.safetensors", lambda data: data[:-100], "ends early"),
        ("*.safetensors", None, "No such file"),
        ("part-*", lambda data: data[:-1], "fails its checksum"),
        ("version.rdmad", lambda data: b"", "not a record of ours"),
    ],
)
def test_damage_is_named_and_never_installed(cluster, store, pattern, damage, phrase):  # CHECKED
    reader = cluster.node("reader", "--store", store)
    trainer = cluster.node("trainer", "--store", store, "--persist")
    push(trainer, 1)
    push(trainer, 2)
    trainer.stop()
    (file,) = store.glob(f"*/*/*/version-2-*/{pattern}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    eventually(lambda: not reader.ctl("peers")["peers"])
    with fails(file.name, phrase, "[store-damaged]"):
        pulled(reader, "--version=2")
    assert not list((cluster.folder / "out").glob("*.safetensors"))
    assert pulled(reader, "--version=1") == step(1)


def test_commits_outlive_every_daemon(cluster, store, model, model_file):
    flags = ["--store", store, "--persist"]
    nodes = [cluster.node(name, *flags) for name in ("first", "second")]
    for version in (1, 2, 3):
        ranks = [
            node.start_ctl(
                "push",
                "org/policy",
                model_file,
                f"--version={version}",
                f"--shard={r}/2",
                "--run=a",
            )
            for r, node in enumerate(nodes)
        ]
        for rank in ranks:
            finish(rank)
    for node in nodes:
        node.kill()

    later = cluster.alone("later", *flags)
    assert [(v["version"], v["run"], v["nodes"]) for v in later.ctl("ls")["versions"]] == [
        (2, "a", []),
        (3, "a", []),
    ]
    report = later.ctl("pull", "org/policy", cluster.folder / "out")
    assert (report["version"], list(report["bytes_by_transport"])) == (3, ["disk"])
    assert weights.load(Path(report["file"])) == model
    with fails("has already committed version 3"):
        later.ctl("push", "org/policy", model_file, "--version=3", "--run=a")
    assert later.ctl("push", "org/policy", model_file, "--run=a")["version"] == 4


def test_what_was_retired_or_removed_does_not_come_back(persisting, store):
    push(persisting, 7, "--run=old")
    for version in (1, 2):
        push(persisting, version, "--run=new")
    persisting.ctl("rm", "policy", "--version=2")
    persisting.restart()
    assert (versions(persisting), pulled(persisting), entries(store)) == (
        [1],
        step(1),
        ["version-1"],
    )
    persisting.ctl("rm", "policy")
    persisting.restart()
    assert versions(persisting) == []


def test_a_slow_disk_holds_up_pushes_and_not_readers(stalling, store, puppet):  # BOUNDED
    daemon, marker = stalling
    trainer, reader = puppet(daemon), puppet(daemon)
    marker.touch()
    for version in (1, 2, 3, 4):
        trainer.do(f"fill {version}", f"push {version} 30")
        assert (reader.pull(version), reader.holds(version)) == (str(version), True)
    with fails("timed out on the store", "4 versions behind"):
        trainer.do("push 5 1")
    marker.unlink()
    trainer.publish(5)
    eventually(lambda: entries(store) == ["version-4", "version-5"])


def test_what_is_removed_while_it_waits_for_the_disk_does_not_come_back(stalling, store, puppet):
    daemon, marker = stalling
    trainer = puppet(daemon)
    trainer.publish(1)
    marker.touch()
    trainer.do("push 2 30", "push 3 30")
    eventually(lambda: versions(daemon) == [1, 2, 3])
    removal = daemon.start_ctl("rm", "policy")
    eventually(lambda: versions(daemon) == [])
    marker.unlink()
    finish(removal)
    eventually(lambda: entries(store) == [])
    daemon.restart()
    assert versions(daemon) == []


def test_rm_clears_what_an_ended_job_left(cluster, disk_pair, store):
    reader, trainer = disk_pair
    push(trainer, 9)
    pulled(reader)
    for node in disk_pair:
        node.kill()
    assert entries(store) == ["version-9"]
    cluster.alone("later", "--store", store).ctl("rm", "policy")
    assert entries(store) == []


def test_without_persist_an_earlier_jobs_weights_are_not_served(cluster, disk_pair, store):
    reader, trainer = disk_pair
    push(trainer, 9)
    pulled(reader)
    for node in disk_pair:
        node.kill()
    assert versions(cluster.alone("later", "--store", store, "--persist")) == []


def test_a_pull_goes_on_from_the_store_when_its_holder_dies(cluster, store):
    reader = cluster.node("reader", "--store", store)
    tap = Tap(cluster, "trainer", "--store", store, "--persist")
    try:
        push(tap.daemon, 1, hidden=1024)
        tap.arm(pause_after=2**22)
        pull = reader.start_ctl("pull", "policy", cluster.folder / "out")
        assert tap.paused.wait(30)
        tap.daemon.kill()
    finally:
        tap.close()
    report = finish(pull)
    assert "disk" in report["bytes_by_transport"]
    assert weights.load(Path(report["file"])) == step(1, 1024)


def test_a_kill_in_mid_write_damages_nothing(persisting, store):  # WHOLE
    push(persisting, 1, "--keep=1")
    path = weights.save(store.with_name("big"), {"w": weights.Tensor("U8", (2**28,), bytes(2**28))})
    pusher = persisting.start_ctl("push", "policy", path, "--keep=1")
    while not list(store.glob("*/*/*/.incoming-*/*.safetensors")):
        assert pusher.poll() is None
    persisting.process.send_signal(signal.SIGSTOP)
    assert entries(store) == [".incoming-version-2", "version-1"]
    persisting.restart()
    with fails("not known whether"):
        finish(pusher)
    assert (versions(persisting), pulled(persisting)) == ([1], step(1))
    eventually(lambda: entries(store) == ["version-1"])


def test_a_full_disk_and_then_a_read_only_one(cluster, small_disk):
    daemon = cluster.alone("solo", "--store", small_disk, "--persist", "--keep=1")
    push(daemon, 1)
    with fails("version 2", "can be pulled", "No space left on device", "[store-full]"):
        push(daemon, 2, hidden=512)
    assert pulled(daemon) == step(2, 512)
    assert not list(small_disk.glob("*/*/*/.incoming-*/*.safetensors"))

    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    daemon.restart()
    with fails("Read-only file system", "[store-unwritable]"):
        push(daemon, 3)
    assert "[store-unwritable]" in run("rdmactl", "doctor", "--socket", daemon.socket)[1]
    daemon.restart()
    assert pulled(daemon) == step(1)


def test_a_holder_that_cannot_write_fails_the_pull_and_then_recovers(disk_pair):  # BOUNDED
    reader, trainer = disk_pair
    push(trainer, 1, hidden=512)
    limit = resource.RLIMIT_FSIZE
    resource.prlimit(trainer.process.pid, limit, (2**20, resource.RLIM_INFINITY))
    with fails("on node 'trainer'", "File too large", "[store-full]"):
        pulled(reader)
    resource.prlimit(trainer.process.pid, limit, (resource.RLIM_INFINITY,) * 2)
    out = reader.socket.parent / "out"
    eventually(lambda: run("rdmactl", "pull", "policy", out, "--socket", reader.socket)[0] == 0)
    assert pulled(reader) == step(1, 512)


def test_a_reader_may_mount_it_read_only(cluster, small_disk, model, model_file):
    view = cluster.folder / "view"
    view.mkdir()
    subprocess.run(["mount", "--bind", "-o", "ro", small_disk, view], check=True)
    try:
        trainer = cluster.node("trainer", "--transports=disk", "--store", small_disk)
        reader = cluster.node("reader", "--transports=disk", "--store", view)
        trainer.ctl("push", "policy", model_file)
        assert pulled(reader) == model
        reader.ctl("rm", "policy")
        eventually(lambda: entries(small_disk) == [])
    finally:
        subprocess.run(["umount", "--lazy", view], check=True)


def test_names_stay_inside_the_store_and_strangers_files_are_left_alone(
    persisting, store, model, model_file
):
    names = ["policy", "policy/version-1", ".probes", "é" * 127, "a b\\..", "%2F"]
    push(persisting, 1)
    notes = store / "default/default/policy/version-1-notes"
    notes.write_text("mine")
    for name in names:
        persisting.ctl("push", name, model_file)
    persisting.restart()
    assert all(pulled(persisting, name=name) == model for name in names)
    assert len(list(store.glob("default/default/*"))) == len(names)
    persisting.ctl("rm", "policy")
    assert os.listdir(notes.parent) == [notes.name]  # noqa: PTH208


def test_a_store_of_format_1_opens(cluster, store):
    """The folder was written by the first release, from step(1, 2), and must never be changed."""
    shutil.copytree(FORMAT_1, store)
    daemon = cluster.alone("solo", "--store", store, "--persist")
    assert pulled(daemon) == step(1, 2)


def test_a_later_format_is_neither_read_nor_removed(cluster, store):
    shutil.copytree(FORMAT_1, store)
    (record,) = store.rglob("version.rdmad")
    record.write_bytes(record.read_bytes().replace(b"format 1", b"format 2"))
    daemon = cluster.alone("solo", "--store", store, "--persist", "--keep=1")
    assert "[store-too-new]" in daemon.log.read_text()
    push(daemon, 5)
    daemon.ctl("rm", "policy")
    assert entries(store) == ["version-1"]
