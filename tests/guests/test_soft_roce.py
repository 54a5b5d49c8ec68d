"""The verbs transport on the real rdma-core and kernel, over Soft-RoCE in two guests."""

import json
import re

import pytest

from tests.guests import qemu
from tests.guests.helpers import fetch, pull, push, route, run_conformance_suite
from tests.hardware.lab import by_name, codes, finding, rails, twins
from tests.system.helpers import eventually
from tools import weights
from tools.cluster import CommandError

pytestmark = pytest.mark.timeout(900)

NEGOTIATED_MTU = 1024
ONE_RAIL = "--devices rxe0"


@pytest.mark.parametrize(("index", "kind"), [(0, "verbs"), (1, "rdma_cm")])
def test_conformance_suite_passes(guests, index, kind):
    guest = guests[index]
    before = guest.packets_received()
    run_conformance_suite(guest, kind)
    assert guest.packets_received() > before


def test_rdma_carries_a_resharded_pull(guests, model):  # LOUD
    trainer, reader = guests
    with qemu.running_daemons(guests, ONE_RAIL):
        device = reader.ctl("devices")["devices"][0]
        assert (device["name"], device["usable"]) == ("rxe0:1", True)
        # GID 0 is link-local, and GID 1 is the address.
        assert f"software RoCE v2, GID 1 ({reader.address} on eth0)" in device["detail"]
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
            assert f"(MTU {NEGOTIATED_MTU}, 2 queue pairs)" in report["routes"][0]["reason"]
            assert "[mtu-mismatch]" in report["routes"][0]["reason"]

        sent = reader.ctl("status")["bytes_received"]
        eventually(lambda: trainer.ctl("status")["bytes_sent"] == sent)
        assert sent == pytest.approx(weights.total_bytes(model), rel=0.001)


def test_a_fabric_that_starts_to_drop_rdma_steps_down_to_tcp_and_says_why(guests, model):  # LOUD
    trainer, reader = guests
    with qemu.running_daemons(guests, ONE_RAIL):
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
            r"Not verbs: (an RDMA READ on rxe0|no data)", report["routes"][0]["fallback_cause"]
        )


def test_isolated_rails_give_errno_110_and_both_carry_bytes(guests, model):
    trainer, reader = guests
    with qemu.running_daemons(guests):
        report = reader.ctl(f"doctor --require rdma --peer {trainer.name}")
        assert "software-device" in codes(by_name(report)["rxe1:1"])
        pairs = {(p["port"], p["peer_port"]): p for p in report["peer"]["pairs"]}
        for across in [("rxe0:1", "rxe1:1"), ("rxe1:1", "rxe0:1")]:
            assert "errno 110" in finding(pairs[across], "no-arp-reply")["message"]
        assert rails(report["route"]) == twins("rxe0", "rxe1")

        push(trainer)
        before = [reader.packets_received(rail) for rail in (0, 1)]
        report, pulled = pull(reader)
        assert (pulled, list(report["bytes_by_transport"])) == (model, ["verbs"])
        for rail, used in enumerate(route(reader)["rails"]):
            assert used["bytes"] > report["bytes"] / 10
            assert reader.packets_received(rail) - before[rail] >= used["bytes"] / 4096


def test_a_link_that_is_cut_in_mid_pull_hands_over_and_comes_back(guests):  # ALONE
    trainer, reader = guests
    model = weights.random_transformer(layers=3, hidden=640)
    weights.save(trainer.shared / "large.safetensors", model)
    with qemu.running_daemons(guests):
        trainer.ctl("push policy large.safetensors")
        assert rails(route(reader)) == twins("rxe0", "rxe1")
        trainer.run("tc qdisc add dev eth1 root netem rate 4mbit")  # So that the cut is in time.
        try:
            report = json.loads(
                reader.run(
                    "packets=/sys/class/net/eth1/statistics/rx_packets; read start <$packets\n"
                    "rdmactl --json pull policy /run/pulled & pull=$!\n"
                    "while read now <$packets; [ $((now - start)) -lt 50 ]; do sleep 0.02; done\n"
                    "tc qdisc add dev eth1 ingress\n"
                    "tc filter add dev eth1 ingress u32 match u32 0 0 action drop; wait $pull"
                )
            )
            after = route(reader)
        finally:
            trainer.run("tc qdisc delete dev eth1 root")
            reader.run("tc qdisc delete dev eth1 ingress")
        assert (fetch(reader, report), list(report["bytes_by_transport"])) == (model, ["verbs"])
        assert rails(after) == twins("rxe0")
        assert "rxe1:1" in finding(after, "no-response")["message"]
        eventually(lambda: rails(route(reader)) == twins("rxe0", "rxe1"), seconds=90)


def test_connecting_through_rdma_cm(guests, model):
    trainer, reader = guests
    with qemu.running_daemons(guests, "--rdma-cm"):
        push(trainer)
        report, pulled = pull(reader)
        assert (pulled, list(report["bytes_by_transport"])) == (model, ["verbs"])
        assert {r["detail"] for r in route(reader)["rails"]} == {"through rdma_cm, 2 queue pairs"}
        assert f"dst-addr {trainer.address}:" in reader.run("rdma resource show cm_id")


@pytest.mark.parametrize(("kibibytes", "phrase"), [(64, "may lock only 64"), (66_000, "errno 12")])
def test_a_low_locked_memory_limit(guests, model, kibibytes, phrase):  # LOUD
    """The first is refused at once. The second is met by the kernel, at the pool for packing."""
    trainer, reader = guests
    launcher = f"prlimit --memlock={kibibytes * 1024} setpriv --bounding-set=-ipc_lock"
    with qemu.running_daemons(guests, ONE_RAIL, launcher):
        push(trainer)
        report, pulled = pull(reader, "--shard 0/2 --split '*.down_proj.weight=1'")
        assert pulled == {k: t.chunk(int("down_proj" in k), 0, 2) for k, t in model.items()}
        assert "tcp" in report["bytes_by_transport"]
        cause = next(r["fallback_cause"] for r in report["routes"] if r["transport"] == "tcp")
        assert phrase in cause
        assert "[memlock-low]" in cause


def test_a_port_that_goes_down_is_restarted_and_proved_again(guests):
    guest = guests[0]

    def port():
        return guest.ctl("devices")["devices"][0]

    with qemu.running_daemons([guest], ONE_RAIL):
        guest.run("ip link set eth0 down")
        try:
            eventually(lambda: "the port is down" in port()["detail"])
            assert not port()["usable"]
        finally:
            guest.run("ip link set eth0 up")
        eventually(lambda: port()["usable"], seconds=60)
        restarted = [actor["name"] for actor in guest.ctl("status")["actors"] if actor["restarts"]]
        assert restarted == ["device/rxe0:1"]


@pytest.mark.parametrize("connector", ["", "--rdma-cm"], ids=["direct", "rdma_cm"])
@pytest.mark.long
def test_a_flap_keeps_the_holders_memory_regions(guests, model, connector):
    trainer, reader = guests
    flags = f"--devices rxe1 {connector}"

    def usable():
        return by_name(trainer.ctl("devices"))["rxe1:1"]["usable"]

    def serve_a_new_reader():
        """Returns the kernel's numbers for the regions that are larger than a probe."""
        with qemu.running_daemons([reader], flags, catalog=trainer):
            report, pulled = pull(reader)
        assert (pulled, list(report["bytes_by_transport"])) == (model, ["verbs"])
        regions = json.loads(trainer.run("rdma --json resource show mr"))
        return {region["mrn"] for region in regions if region["mrlen"] > 2**20}

    with qemu.running_daemons([trainer], flags):
        push(trainer)
        before = serve_a_new_reader()
        # Soft-RoCE loses rdma_cm for good if the kernel has to disconnect over a link that is down.
        eventually(lambda: "type RC" not in trainer.run("rdma resource show qp link rxe1/1"))
        trainer.run("ip link set eth1 down")
        try:
            eventually(lambda: not usable())
        finally:
            trainer.run("ip link set eth1 up")
        eventually(usable, seconds=60)
        assert before
        assert serve_a_new_reader() == before


def test_verbs_alone_means_rdma_or_an_error(guests, model):
    trainer, reader = guests
    reader.run("rdma link delete rxe0; rdma link delete rxe1")
    try:
        with qemu.running_daemons(guests, "--transports verbs --require none"):
            push(trainer)
            with pytest.raises(CommandError, match="Not verbs: on this node, .*no RDMA device"):
                pull(reader)
    finally:
        reader.run("for i in 0 1; do rdma link add rxe$i type rxe netdev eth$i; done")
