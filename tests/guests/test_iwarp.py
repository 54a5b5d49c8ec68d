"""The verbs transport on real iWARP: the kernel's siw device, which speaks it over TCP."""

import pytest

from tests.guests import qemu
from tests.guests.helpers import pull, push, route, run_conformance_suite
from tests.guests.packets import Capture
from tests.hardware.lab import by_name, codes, finding, rails, twins
from tests.system.helpers import eventually
from tools import weights

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

ONLY_SIW = "--devices siw0"


@pytest.fixture(scope="module", autouse=True)
def siw(guests):
    for guest in guests:
        guest.run(
            f"ip address add 192.168.72.{guest.number}/24 dev eth2; ip link set eth2 up\n"
            "rdma link add siw0 type siw netdev eth2"
        )
    yield
    for guest in guests:
        guest.run("rdma link delete siw0; ip address flush dev eth2; ip link set eth2 down")


def test_conformance_suite_passes(guests):
    run_conformance_suite(guests[0], "verbs", "RDMAD_TEST_PORT=siw0:1")


def test_iwarp_carries_a_resharded_pull(guests, model):
    trainer, reader = guests
    with qemu.running_daemons(guests, ONLY_SIW):
        port = by_name(reader.ctl("devices"))["siw0:1"]
        assert (port["usable"], codes(port)) == (True, {"iwarp", "software-device"})
        push(trainer)
        capture = Capture(reader)
        report, pulled = pull(reader, "--shard 1/2 --split '*.down_proj.weight=1'")
        assert pulled == {k: t.chunk(int("down_proj" in k), 1, 2) for k, t in model.items()}
        assert report["bytes_by_transport"] == {"verbs": weights.total_bytes(pulled)}
        assert rails(route(reader)) == twins("siw0")
        arrived = sum(p.size for p in capture.packets() if p.source == "192.168.72.1")
        assert arrived >= report["bytes"]


def test_a_locked_memory_limit_that_cannot_be_lifted_is_named(guests):  # LOUD
    """Root is exempt from it on every other device."""
    guest = guests[0]
    with qemu.running_daemons([guest], ONLY_SIW, "setpriv --bounding-set=-sys_resource"):
        port = by_name(guest.ctl("devices"))["siw0:1"]
    assert "CAP_IPC_LOCK does not exempt it" in finding(port, "memlock-tight")["message"]


def test_a_holder_outlives_its_reader_and_lets_go_of_the_connection(guests, model):  # ALONE
    trainer, reader = guests
    with qemu.running_daemons([trainer], ONLY_SIW):
        push(trainer)
        for _ in range(2):
            with qemu.running_daemons([reader], ONLY_SIW, catalog=trainer):
                report, pulled = pull(reader)
            assert (pulled, list(report["bytes_by_transport"])) == (model, ["verbs"])
        eventually(lambda: trainer.run("rdma resource show qp link siw0/-") == "", seconds=60)
