"""The .deb, installed in two emulated guests that run systemd and have Soft-RoCE."""

import shutil

import pytest

from tests.guests import qemu
from tests.system.helpers import eventually, fails
from tools import weights
from tools.cluster import finish, start

pytestmark = pytest.mark.timeout(1200)

MEMBER = "setpriv --reuid=65534 --regid=65534 --groups=$(id -g rdmad)"
STRANGER = "setpriv --reuid=65534 --regid=65534 --clear-groups"


@pytest.fixture(scope="module")
def guests(tmp_path_factory, deb):
    if reason := qemu.why_unavailable():
        pytest.skip(reason)
    with qemu.boot_pair(tmp_path_factory.mktemp("guests"), (4200, 4200), systemd=True) as pair:
        shared = pair[0].shared
        shutil.copy(deb, shared / "rdmad.deb")
        finish(start("rdmactl", "certs", shared / "certs", "--json"))
        for guest in pair:
            guest.prologue = ""
            # No udev runs here. The first line does what rdma-core's rules would.
            # The second spares dpkg minutes of indexing the host's man pages.
            guest.run(f"""chmod 666 /dev/infiniband/*
                rm -f /var/lib/man-db/auto-update
                hostname {guest.name}
                dpkg --install rdmad.deb
                install -D -g rdmad -m 640 -t /etc/rdmad/tls certs/ca.crt certs/tls.*
                sed -i -E 's/^#(listen|join|tls-dir|metrics) /\\1 /; s/node-0/{pair[0].address}/' \\
                  /etc/rdmad/rdmad.toml
                systemctl enable --now rdmad""")
        for guest in pair:
            guest.ctl("status --wait 120")
        yield pair


def show(guest, name):
    return guest.run(f"systemctl show rdmad --value --property {name}").strip()


def test_the_unit_is_valid_and_ready(guests):
    guest = guests[0]
    assert guest.run("systemd-analyze verify rdmad.service 2>&1") == ""
    eventually(lambda: (show(guest, "SubState"), show(guest, "StatusText")) == ("running", "ready"))
    process = f"/proc/{show(guest, 'MainPID')}"
    assert guest.run(f"stat -c %U {process}") == "rdmad\n"
    assert "Seccomp:\t2" in guest.run(f"cat {process}/status")
    assert "unlimited" in guest.run(f"grep 'locked memory' {process}/limits")


def test_a_member_of_the_group_syncs_over_rdma(guests):
    trainer, reader = guests
    model = weights.random_transformer(layers=2, hidden=256)
    weights.save(trainer.shared / "model.safetensors", model)
    with fails("write permission"):
        trainer.run(f"{STRANGER} rdmactl status")
    trainer.run(f"cp model.safetensors /run; {MEMBER} rdmactl push policy /run/model.safetensors")
    before = reader.packets_received(0) + reader.packets_received(1)
    said = reader.run(f"{MEMBER} rdmactl pull policy /dev/shm/out --json")
    assert '"verbs": ' in said
    assert '"tcp"' not in said
    assert reader.packets_received(0) + reader.packets_received(1) > before
    reader.run("cat /dev/shm/out/model.safetensors >pulled.safetensors")
    assert weights.load(reader.shared / "pulled.safetensors") == model


@pytest.mark.parametrize("signal", ["KILL", "STOP"])  # The watchdog must notice the second.
def test_it_comes_back(guests, signal):
    guest = guests[1]
    restarts = int(show(guest, "NRestarts"))
    folder = guest.run("stat -c %i /run/rdmad")
    guest.run(f"kill -{signal} {show(guest, 'MainPID')}")
    eventually(lambda: int(show(guest, "NRestarts")) > restarts, 180)
    assert guest.ctl("status --wait 120")["ready"]
    assert guest.run("stat -c %i /run/rdmad") == folder


def test_a_memory_limit_brings_an_error_and_no_kill(guests):
    guest = guests[0]
    for name, size in (("small", 64 * 2**20), ("large", 200 * 2**20)):
        tensor = weights.Tensor("U8", (size,), bytes(size))
        weights.save(guest.shared / f"{name}.safetensors", {"w": tensor})
    guest.run("""echo 'host-memory = 8 GiB' >>/etc/rdmad/rdmad.toml
        systemctl set-property rdmad MemoryMax=300M
        systemctl restart rdmad""")
    assert guest.ctl("status --wait 120")["memory"]["budget_bytes"] == 150 * 2**20
    with fails("whole budget is 150"):
        guest.ctl("push large large.safetensors")
    guest.ctl("push small small.safetensors")
    # The client wrote those pages, and yet they count against the daemon.
    charged = guest.run("grep '^shmem ' /sys/fs/cgroup/system.slice/rdmad.service/memory.stat")
    assert int(charged.split()[1]) >= 60 * 2**20
    assert show(guest, "NRestarts") == "0"


def test_removal_stops_it_and_keeps_the_settings(guests):
    guest = guests[1]
    guest.run("dpkg --remove rdmad; test -e /etc/rdmad/rdmad.toml")
    assert guest.run("ls /run/rdmad") == ""
