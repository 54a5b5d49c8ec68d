"""The libfabric transport on the real `verbs;ofi_rxm` provider, over Soft-RoCE.

Like EFA's provider, and unlike the software ones, it needs local descriptors, its own keys and
virtual addresses.
"""

import pytest

from tests.doubles.hosts import LIBFABRICS
from tests.guests import qemu
from tests.guests.helpers import pull, push, route
from tests.hardware.lab import by_name
from tests.needs import missing
from tests.system.helpers import eventually
from tools import weights

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

PORT = "verbs/rxe1"
FLAGS = f"--transports libfabric,tcp --libfabric-provider verbs --devices {PORT}"
# By default ofi_rxm sizes a completion queue for more peers than Soft-RoCE allows, and can take
# longer to fill its pools in an emulator than a test transfer may.
SMALL = "env FI_UNIVERSE_SIZE=16 FI_OFI_RXM_MSG_RX_SIZE=16 FI_OFI_RXM_BUFFER_SIZE=1024"
LARGEST_MTU = 4096


def await_port(guest):
    def port():  # It is not listed until libfabric has been tried in a child process.
        return by_name(guest.ctl("devices")).get(PORT, {})

    eventually(lambda: port().get("usable"), seconds=60)
    return port()


@pytest.mark.parametrize("release", [1, 2])
def test_the_verbs_provider_carries_a_resharded_pull(guests, model, release):
    if release == 2 and not LIBFABRICS[2].exists():
        missing("there is no libfabric 2; ./dev test installs it")
    trainer, reader = guests
    library = f"LD_LIBRARY_PATH={LIBFABRICS[2].parent}" if release == 2 else ""
    with qemu.running_daemons(guests, FLAGS, f"{SMALL} {library}"):
        for guest in guests:
            detail = await_port(guest)["detail"]
            assert detail.startswith(f"libfabric {release}.")
            assert "provider verbs;ofi_rxm, addressed by virtual address" in detail
        push(trainer)
        eventually(lambda: route(reader)["transport"] == "libfabric", seconds=60)
        before = reader.packets_received(rail=1)
        report, pulled = pull(reader, "--shard 1/2 --split '*.down_proj.weight=1'")
        assert pulled == {k: t.chunk(int("down_proj" in k), 1, 2) for k, t in model.items()}
        assert report["bytes_by_transport"] == {"libfabric": weights.total_bytes(pulled)}
        assert reader.packets_received(rail=1) - before >= report["bytes"] / LARGEST_MTU
