"""Two emulated guests with Soft-RoCE: the real verbs stack, over a software device.

The guests run this machine's binaries through a read-only share, and are wired only to each other,
by four cables. The first two are rails, and control traffic takes the first. The other two are
left for tests to set up, and what crosses them is captured.
"""

import contextlib
import json
import lzma
import os
import select
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tools.cluster import BIN, ROOT, CommandError

KERNEL = ROOT / ".cache" / "guest-kernel"
MODULES = [
    *["virtio_pci", "virtio_net", "9pnet_virtio", "9p", "overlay"],
    *["crc32_generic", "ib_uverbs", "rdma_ucm", "rdma_rxe"],
    *["sch_ingress", "cls_u32", "act_gact", "sch_netem", "bonding", "8021q"],
    *["libcrc32c", "crc32c_generic"],  # For siw.
]
SPARE_CABLES = (2, 3)
CAPTURED_BYTES = 64  # Of each packet.
TOOLS = ["qemu-system-x86_64", "busybox", "cpio", "modprobe", "rdma", "tc", "ib_read_bw", "setpriv"]
SEARCH_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
BOOT_SECONDS = 180
CONTROL_PORT = 7450
# The files are the host's, so its disks and its clean-up of /tmp are left out.
SYSTEMD_SETTINGS = "SYSTEMD=1 fstab=no systemd.mask=systemd-tmpfiles-setup.service"


def why_unavailable():
    """Returns what is missing on this machine, or None."""
    missing = [tool for tool in TOOLS if not shutil.which(tool, path=SEARCH_PATH)]
    if not KERNEL.exists():
        missing.append("the guest kernel")
    elif not any(KERNEL.rglob("siw.ko*")):
        missing.append("the guest kernel's siw module")
    return f"missing {', '.join(missing)}; ./dev test installs them" if missing else None


def _read_module(path):
    if path.suffix == ".zst":
        return subprocess.check_output(["zstd", "--decompress", "--stdout", path])
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def _make_initramfs(folder, shared):
    root = folder / "initramfs"
    (root / "bin").mkdir(parents=True)
    (root / "modules").mkdir()
    shutil.copy(shutil.which("busybox", path=SEARCH_PATH), root / "bin")
    shutil.copy(Path(__file__).with_name("init.sh"), root / "init")
    (root / "init").chmod(0o755)
    (root / "shared-path").write_text(str(shared))

    release = next((KERNEL / "lib" / "modules").iterdir()).name
    modprobe = [shutil.which("modprobe", path=SEARCH_PATH), "--config=/dev/null", "--show-depends"]
    listing = subprocess.check_output(
        [*modprobe, "-d", KERNEL, "-S", release, "-a", *MODULES], text=True
    )
    paths = [line[7:].strip() for line in listing.splitlines() if line.startswith("insmod ")]
    paths += list(KERNEL.rglob("siw.ko*"))
    for order, path in enumerate(map(Path, dict.fromkeys(paths))):
        (root / "modules" / f"{order:02}-{path.name.split('.')[0]}.ko").write_bytes(
            _read_module(path)
        )

    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = folder / "initramfs.cpio"
    archive.write_bytes(
        subprocess.check_output(
            ["cpio", "--quiet", "-o", "-H", "newc"], input=names.encode(), cwd=root
        )
    )
    return archive


def _escape(path):
    return str(path).replace(",", ",,")


def _share(path, tag, extra=""):
    return [
        "-virtfs",
        f"local,path={_escape(path)},mount_tag={tag},security_model=none,multidevs=remap{extra}",
    ]


class Guest:
    def __init__(self, number, settings, initramfs, shared, wires):
        self.number = number
        self.name = f"guest{number}"
        self.address = f"192.168.70.{number}"
        self.shared = shared
        self.console = shared / f"{self.name}.console"
        self.prologue = f"export PATH={shlex.quote(str(BIN))}:$PATH RDMAD_SOCKET=/run/rdmad.sock\n"
        self.captures = {
            cable: shared.parent / f"{self.name}-{cable}.pcap" for cable in SPARE_CABLES
        }
        self._jobs = 0
        boot = f"console=ttyS0 quiet panic=-1 mitigations=off NUMBER={number} {settings}"
        network = []
        for rail, wire in enumerate(wires):
            mac = f"52:54:00:00:0{rail}:0{number}"
            network += ["-netdev", f"socket,id=rail{rail},fd={wire.fileno()}"]
            network += ["-device", f"virtio-net-pci,netdev=rail{rail},romfile=,mac={mac}"]
        for cable, path in self.captures.items():
            dump = f"id=dump{cable},netdev=rail{cable},maxlen={CAPTURED_BYTES},file={_escape(path)}"
            network += ["-object", f"filter-dump,{dump}"]
        # One CPU each: emulated guests with two have hung while booting.
        self.process = subprocess.Popen(
            [
                *["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"],
                *["-accel", "tcg", "-cpu", "max", "-smp", "1", "-m", "1536"],
                *["-kernel", next((KERNEL / "boot").glob("vmlinuz-*"))],
                *["-initrd", initramfs, "-append", boot],
                *["-serial", f"file:{self.console}", "-serial", "stdio"],
                *_share("/", "host", ",readonly=on"),
                *_share(shared, "shared"),
                *network,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[wire.fileno() for wire in wires],
        )

    def read_line(self, timeout):
        ready = select.select([self.process.stdout], [], [], timeout)[0]
        line = self.process.stdout.readline() if ready else b""
        if not line:
            raise CommandError(
                f"{self.name} did not answer. Its console:\n{self.console.read_text()}"
            )
        return line.decode().strip()

    def run(self, script, timeout=300):
        """Runs a shell script in the shared folder, and returns what it printed."""
        self._jobs += 1
        job = self.shared / f"{self.name}-{self._jobs}"
        job.with_suffix(".sh").write_text(self.prologue + script)
        self.process.stdin.write(f"{job.name}\n".encode())
        status = self.read_line(timeout)
        output = job.with_suffix(".out").read_text()
        if status != "0":
            raise CommandError(f"{script}\n{output}{job.with_suffix('.err').read_text()}")
        return output

    def ctl(self, arguments):
        return json.loads(self.run(f"rdmactl --json {arguments}"))

    def start_daemon(self, catalog, flags="", launcher=""):
        self.run(
            f"{launcher} rdmad --node-name {self.name} --listen 0.0.0.0:{CONTROL_PORT} --insecure "
            f"--join {catalog.address}:{CONTROL_PORT} {flags} >>{self.name}.log 2>&1 &\n"
            "echo $! >/run/rdmad.pid"
        )

    def stop_daemon(self):
        self.run("kill $(cat /run/rdmad.pid); while [ -e /run/rdmad.sock ]; do sleep 0.1; done")

    def packets_received(self, rail=0):
        return int(self.run(f"cat /sys/class/infiniband/rxe{rail}/ports/1/hw_counters/rcvd_pkts"))


def _cable():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ends = [socket.create_connection(server.getsockname()), server.accept()[0]]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


@contextlib.contextmanager
def boot_pair(folder, mtus, systemd=False) -> Iterator[list[Guest]]:
    """`mtus` are those of the first rail's two ends."""
    shared = folder.resolve() / "shared"
    shared.mkdir()
    shutil.copy(Path(__file__).with_name("jobs.sh"), shared)
    initramfs = _make_initramfs(folder, shared)
    with contextlib.ExitStack() as stack:
        guests = []
        cables = [_cable() for _ in range(2 + len(SPARE_CABLES))]
        for number, (mtu, *ends) in enumerate(zip(mtus, *cables, strict=True), start=1):
            with contextlib.ExitStack() as ours:
                for end in ends:
                    ours.enter_context(end)
                settings = f"MTU={mtu} {SYSTEMD_SETTINGS if systemd else ''}"
                guests.append(Guest(number, settings, initramfs, shared, ends))
            stack.enter_context(guests[-1].process)
            stack.callback(guests[-1].process.kill)
        for guest in guests:
            if guest.read_line(BOOT_SECONDS) != "ready":
                raise CommandError(f"{guest.name} did not boot:\n{guest.console.read_text()}")
        yield guests


@contextlib.contextmanager
def running_daemons(guests, flags="", launcher="", catalog=None):
    """Runs a daemon in each guest, with one command line but for the name."""
    with contextlib.ExitStack() as stack:
        for guest in guests:
            guest.start_daemon(catalog or guests[0], flags, launcher)
            stack.callback(guest.stop_daemon)
        for guest in guests:
            guest.ctl("status --wait 120")
        yield
