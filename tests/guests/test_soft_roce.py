"""The verbs transport on the real rdma-core and kernel, over Soft-RoCE in two guests."""

import json
import os
import re

import pytest

from tests.guests import qemu
from tests.system.helpers import eventually
from tools import weights
from tools.cluster import CommandError

pytestmark = pytest.mark.timeout(900)

# Unequal on purpose: they give RoCE MTUs of 4096 and 1024.
LINK_MTUS = (4200, 1500)
NEGOTIATED_MTU = 1024


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    if reason := qemu.why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with qemu.boot_pair(tmp_path_factory.mktemp("guests"), LINK_MTUS) as pair:
        yield pair


@pytest.fixture(scope="module")
def model(guests):
    tensors = weights.random_transformer(layers=2, hidden=384)
    weights.save(guests[0].shared / "model.safetensors", tensors)
    return tensors


def push(guest):
    guest.run(
        "rdmactl push policy model.safetensors --shard 0/2 & first=$!\n"
        "rdmactl push policy model.safetensors --shard 1/2; wait $first"
    )


def pull(guest, flags=""):
    """Returns the report and the tensors. The share cannot be mapped, hence the copy."""
    report = guest.ctl(f"pull policy /run/pulled {flags}")
    guest.run(f"cat {report['file']} >pulled.safetensors")
    return report, weights.load(guest.shared / "pulled.safetensors")


@pytest.mark.parametrize("index", [0, 1])
def test_conformance_suite_passes_on_verbs(guests, index):
    guest = guests[index]
    before = guest.packets_received()
    guest.run(
        "RDMAD_TEST_REQUIRE_VERBS=1 transports_test --gtest_filter='*/verbs' "
        "--gtest_output=json:conformance.json"
    )
    (suite,) = json.loads((guest.shared / "conformance.json").read_text())["testsuites"]
    assert suite["tests"] > 5
    assert {test["result"] for test in suite["testsuite"]} == {"COMPLETED"}
    assert guest.packets_received() > before


def test_rdma_carries_a_resharded_pull(guests, model):  # LOUD
    trainer, reader = guests
    with qemu.running_daemons(guests):
        device = reader.ctl("devices")["devices"][0]
        assert (device["name"], device["usable"]) == ("rxe0:1", True)
        # GID 0 is link-local, and GID 1 is the address.
        assert f"software RoCE v2, GID 1 ({reader.address})" in device["detail"]
        push(trainer)

        for rank in range(3):
            before = reader.packets_received()
            report, pulled = pull(reader, f"--shard {rank}/3 --split '*.down_proj.weight=1'")
            assert pulled == {
                name: tensor.chunk(1 if "down_proj" in name else 0, rank, 3)
                for name, tensor in model.items()
            }
            assert report["bytes_by_transport"] == {"verbs": weights.total_bytes(pulled)}
            assert reader.packets_received() - before >= report["bytes"] / NEGOTIATED_MTU
            assert f"MTU {NEGOTIATED_MTU}" in report["routes"][0]["reason"]

        sent = trainer.ctl("status")["bytes_sent"]
        assert sent == reader.ctl("status")["bytes_received"]
        assert sent == pytest.approx(weights.total_bytes(model), rel=0.001)


def test_a_fabric_that_starts_to_drop_rdma_steps_down_to_tcp_and_says_why(guests, model):  # LOUD
    trainer, reader = guests
    with qemu.running_daemons(guests):
        push(trainer)
        assert reader.ctl("peers")["peers"][0]["transport"] == "verbs"
        # RoCE v2 travels in UDP. A routing rule would miss it, as a queue pair keeps its route.
        reader.run(
            "tc qdisc add dev eth0 ingress\n"
            "tc filter add dev eth0 ingress protocol ip u32 match ip protocol 17 0xff action drop"
        )
        try:
            report, pulled = pull(reader)
        finally:
            reader.run("tc qdisc delete dev eth0 ingress")
        assert pulled == model
        assert report["bytes_by_transport"] == {"tcp": weights.total_bytes(model)}
        assert re.search(
            r"Not verbs: (an RDMA READ on rxe0|no data)", report["routes"][0]["reason"]
        )


def test_a_port_that_goes_down_is_restarted_and_proved_again(guests):
    guest = guests[0]

    def port():
        return guest.ctl("devices")["devices"][0]

    with qemu.running_daemons([guest]):
        guest.run("ip link set eth0 down")
        try:
            eventually(lambda: "the port is down" in port()["detail"])
            assert not port()["usable"]
        finally:
            guest.run("ip link set eth0 up")
        eventually(lambda: port()["usable"], seconds=60)
        restarted = [actor["name"] for actor in guest.ctl("status")["actors"] if actor["restarts"]]
        assert restarted == ["device/rxe0:1"]


def test_verbs_alone_means_rdma_or_an_error(guests, model):
    trainer, reader = guests
    reader.run("rdma link delete rxe0")
    try:
        with qemu.running_daemons(guests, "--transports verbs"):
            push(trainer)
            with pytest.raises(CommandError, match="Not verbs: on this node, .*no RDMA device"):
                pull(reader)
    finally:
        reader.run("rdma link add rxe0 type rxe netdev eth0")
