"""What real packets look like, and what they survive: Soft-RoCE on a VLAN on a bond."""

import re

import pytest

from tests.guests import qemu
from tests.guests.helpers import pull, push, route
from tests.guests.packets import READ_REQUEST, READ_RESPONSES, Capture
from tests.hardware.lab import by_name, finding

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

VLAN = 7
MEMBERS = [f"eth{cable}" for cable in qemu.SPARE_CABLES]
HOLDERS_CLASS, READERS_CLASS = 104, 40
# The holder has its class from NCCL's file, and sees no other change to /etc.
WITH_NCCL_CONF = (
    "unshare --mount sh -c 'mount -t overlay -o lowerdir=/run/etc:/etc etc /etc; exec \"$@\"' sh"
)


def on_members(guest, command):
    return guest.run("\n".join(command.format(member) for member in MEMBERS))


@pytest.fixture(scope="module", autouse=True)
def bond(guests):
    for guest in guests:
        guest.run("ip link add bond7 mtu 4200 type bond mode balance-xor xmit_hash_policy layer3+4")
        on_members(guest, "ip link set {} master bond7")
        guest.run(
            "ip link set bond7 up; rdma link add rxe_bond type rxe netdev bond7\n"
            f"ip link add vlan7 link bond7 up type vlan id {VLAN}\n"
            f"ip address add 192.168.77.{guest.number}/24 dev vlan7\n"
            f"mkdir /run/etc; echo NCCL_IB_TC={HOLDERS_CLASS} >/run/etc/nccl.conf"
        )
    yield
    for guest in guests:
        guest.run("rdma link delete rxe_bond; ip link delete bond7; rm -r /run/etc")


@pytest.mark.parametrize(
    ("connector", "requests_class"),
    [("", READERS_CLASS), ("--rdma-cm", HOLDERS_CLASS)],
    ids=["direct", "rdma_cm"],
)
def test_weights_carry_the_holders_class_and_survive_loss(guests, model, connector, requests_class):
    trainer, reader = guests
    flags = f"--devices rxe_bond {connector}"
    with (
        qemu.running_daemons([trainer], flags, WITH_NCCL_CONF),
        qemu.running_daemons([reader], f"{flags} --traffic-class {READERS_CLASS}", catalog=trainer),
    ):
        port = by_name(trainer.ctl("devices"))["rxe_bond:1"]
        assert "192.168.77.1 on vlan7" in port["detail"]
        assert finding(port, "bond")["message"] == "bond7 is a bond: eth2 is up, eth3 is up"
        assert port["facts"]["traffic_class"].endswith("from NCCL_IB_TC in /etc/nccl.conf")
        push(trainer)
        assert route(reader)["rails"][0]["detail"].endswith("4 queue pairs")

        capture = Capture(reader)
        on_members(trainer, "tc qdisc add dev {} root netem loss 1% limit 100000")
        try:
            report, pulled = pull(reader)
            queues = on_members(trainer, "tc -s qdisc show dev {}")
        finally:
            on_members(trainer, "tc qdisc delete dev {} root")
        assert (pulled, list(report["bytes_by_transport"])) == (model, ["verbs"])
        assert sum(map(int, re.findall(r"dropped (\d+)", queues))) > 0

        packets = capture.packets()
        data = [p for p in packets if p.roce_opcode in READ_RESPONSES]
        requests = [p for p in packets if p.roce_opcode == READ_REQUEST]
        assert sum(p.size for p in data) >= report["bytes"]
        assert {(p.source, p.vlan, p.traffic_class) for p in data} == {
            ("192.168.77.1", VLAN, HOLDERS_CLASS)
        }
        assert {p.traffic_class for p in requests} == {requests_class}
        assert len({p.source_port for p in data}) > 1
