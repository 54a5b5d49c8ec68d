"""Ports that go down and come back, or whose addresses change, on modelled hosts."""

from pathlib import Path

import pytest

from tests.doubles.hosts import Gid, infiniband, roce
from tests.hardware.lab import big_model, by_name, codes, one_roce
from tests.system.helpers import eventually
from tools import weights

PORT = "mlx5_0"
PROBE_BYTES = 32 * 1024


def one_infiniband(_node):
    return [infiniband(PORT, pkeys=[0x7FFF, 0x8001])]


def port_of(node):
    return by_name(node.ctl("devices"))[f"{PORT}:1"]


def self_tests(node):
    """On a holder, nothing else reads."""
    return len(node.host.log("read"))


def registered_bytes(node):
    sizes = [int(size) for _, size in node.host.log("register")]
    return sum(size for size in sizes if size > PROBE_BYTES)


def serve_again(lab, trainer, name):
    """Returns what the holder had to register for a new reader of the same version."""
    before = registered_bytes(trainer)
    reader = lab.node(name, trainer.nics(2 + len(lab.hosts)), *trainer.connector)
    report = reader.ctl("pull", "policy", lab.cluster.folder / name)
    assert weights.load(Path(report["file"])) == big_model()
    assert list(report["bytes_by_transport"]) == ["verbs"]
    assert reader.stop() == 0  # Or else the next reader could relay from this one.
    return registered_bytes(trainer) - before


def holder(lab, nics, *connector):
    trainer = lab.node("trainer", nics(1), *connector)
    trainer.nics, trainer.connector = nics, connector
    lab.push(trainer, big_model())
    assert serve_again(lab, trainer, "first") > 0
    return trainer


def change_and_await_proof(node, **fields):
    before = self_tests(node)
    node.host.change(PORT, **fields)
    eventually(lambda: self_tests(node) > before and port_of(node)["usable"])


def take_down(node):
    node.host.change(PORT, up=False)
    eventually(lambda: "the port is down" in port_of(node)["detail"])


@pytest.mark.parametrize("connector", [[], ["--rdma-cm"]], ids=["direct", "rdma_cm"])
def test_a_flap_keeps_the_registrations_and_the_port_is_proved_again(lab, connector):
    trainer = holder(lab, one_roce, *connector)
    take_down(trainer)
    change_and_await_proof(trainer, up=True)
    assert serve_again(lab, trainer, "second") == 0


@pytest.mark.parametrize(
    ("nics", "connector", "change"),
    [
        (one_roce, [], {"gids": [Gid(5, "10.0.0.99")]}),
        (one_roce, ["--rdma-cm"], {"gids": [Gid(5, "10.0.0.99")]}),
        (one_infiniband, [], {"lid": 999}),
        (one_infiniband, [], {"pkeys": [0x7FFF, 0x8002, 0x8001]}),
    ],
    ids=["gid", "gid_under_rdma_cm", "lid", "pkey"],
)
def test_so_does_a_new_address(lab, nics, connector, change):
    trainer = holder(lab, nics, *connector)
    change_and_await_proof(trainer, **change)
    assert serve_again(lab, trainer, "second") == 0


@pytest.mark.parametrize("while_down", [False, True])
def test_a_reset_of_the_device_discards_them(lab, while_down):
    trainer = holder(lab, one_roce)
    if while_down:
        take_down(trainer)
    change_and_await_proof(trainer, resets=1, up=True)
    assert serve_again(lab, trainer, "second") > 0


def test_a_port_that_is_taken_out_of_its_partition_says_so_and_comes_back(lab):  # LOUD
    trainer = holder(lab, one_infiniband)
    trainer.host.change(PORT, pkeys=[0x7FFF])
    eventually(lambda: codes(port_of(trainer)) == {"partition-missing"})
    change_and_await_proof(trainer, pkeys=[0x7FFF, 0x8001])
    assert serve_again(lab, trainer, "second") == 0


def two_rails(node, **fields):
    return [roce(f"mlx5_{i}", f"10.{i}.0.{node}", **fields) for i in range(2)]


@pytest.mark.parametrize("has_used_tcp", [False, True])
def test_a_reader_connects_again_at_once_to_a_holder_that_has_flapped(lab, has_used_tcp):
    trainer, reader = lab.pair(one_roce)
    if has_used_tcp:
        take_down(trainer)
        assert lab.sync(trainer, reader).transports == {"tcp"}
        change_and_await_proof(trainer, up=True)
        eventually(lambda: lab.sync(trainer, reader).transports == {"verbs"}, seconds=30)
    assert lab.sync(trainer, reader).transports == {"verbs"}
    take_down(trainer)
    change_and_await_proof(trainer, up=True)
    assert lab.sync(trainer, reader).transports == {"verbs"}
    assert "has been opened again since the rail was made" in reader.log.read_text()


def test_a_reader_hears_in_mid_transfer_of_each_port_that_the_holder_loses(lab):
    trainer = lab.node("trainer", two_rails(1))
    reader = lab.node("reader", two_rails(2, bytes_per_second=2_000_000))
    lab.push(trainer, big_model())
    pull = lab.start_pull(reader)
    eventually(lambda: reader.ctl("status")["bytes_received"] > 0)
    for port in ("mlx5_0", "mlx5_1"):
        trainer.host.change(port, up=False)
    assert lab.finish_pull(reader, pull, big_model()).transports == {"verbs", "tcp"}
    for port in ("mlx5_0", "mlx5_1"):
        assert (
            f"a rail from node 'trainer' failed: on the holder: {port}:1" in reader.log.read_text()
        )
