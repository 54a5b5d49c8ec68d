"""Hosts with hardware that we lack, as data. tests/doubles/host.h says how they are modelled."""

import collections
import dataclasses
import ipaddress
import itertools
import json
import shutil
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from tests.doubles import topology
from tests.needs import missing
from tools.cluster import BIN, ROOT

DOUBLES = BIN / "librdma_doubles.so"
EFA_DOUBLE = BIN / "libefa_double.so"
LIBRARIES = ("libibverbs.so.1", "librdmacm.so.1", "libfabric.so.1", "libcuda.so.1", "libcudart.so")
LIBFABRICS = {
    1: Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"), "libfabric.so.1"),
    2: ROOT / ".cache/libfabric-2/lib/libfabric.so.1",
}
PCI_IDS = {
    "mlx5_core": (0x15B3, 0x1021),
    "efa": (0x1D0F, 0xEFA0),
    "erdma": (0x1DED, 0x107F),
    "bnxt_en": (0x14E4, 0x1760),
    "ice": (0x8086, 0x1592),
    "ionic": (0x1DD8, 0x1002),
}
_serials = itertools.count(1)


@dataclass
class Gid:
    index: int
    ip: str
    version: int = 2
    prefix: int = 24
    ours: bool = True  # Its address is in the daemon's network namespace.


@dataclass
class Nic:
    """A device with one port."""

    name: str
    kind: str  # roce, infiniband, iwarp or efa.
    wiring: str  # Ports with the same one share a switch, or on EFA a security group and family.
    driver: str = "mlx5_core"
    interface: str = ""
    gids: list[Gid] = field(default_factory=list)  # On iWARP, its interface's addresses.
    router: str = ""  # Ports with the same one reach each other with RoCE v2.
    gbps: int = 400
    mtu: int = 4096
    lid: int = 0
    numa_node: int = -1
    bond: dict[str, str] = field(default_factory=dict)  # Each member's state. Each has `gbps`.
    bond_mode: str = "802.3ad 4"
    lower: list[str] = field(default_factory=list)  # What `interface` is stacked on, downwards.
    pkeys: list[int] = field(default_factory=lambda: [0xFFFF])
    service_levels: list[int] = field(default_factory=list)  # Its fabric drops others, if any.
    lossless_class: int = -1  # If set, bursts that reach it in another class are logged as "lost".
    max_requests: int = 2**15
    read_depth: int = 16
    max_mr_size: int = 2**64 - 1
    max_mr: int = 2**20
    max_pages: int = 0  # Of all its regions together. Zero for no limit.
    register_seconds_per_gib: float = 0.0
    free_region_bytes: int = 0  # One of just this size takes no time, as a test cannot scale it.
    max_message: int = 2**30
    native_read: bool = True
    native_write: bool = True
    dma_buf: bool = True
    device_id: int = 0  # On PCI. By default, the driver's usual one.
    max_qp: int = 256  # EFA's queue pairs, for all processes together.
    timeout_ms: int = 5000  # Until EFA gives up on a silent peer. An assumption: AWS does not say.
    switch: int = 0  # On PCIe. The first half of the host's are on one socket.
    # Faults.
    node: str = "present"  # /dev/infiniband/uverbsN: present, missing or denied.
    provider: str = "present"  # present, missing or mismatched.
    in_sysfs: bool = True
    up: bool = True
    resets: int = 0  # Each is fatal to the contexts that are open.
    cut: bool = False  # It looks up, and nothing from outside reaches it.
    corrupt: bool = False  # It damages what it reads, except probes.
    loopback: bool = True
    drops_version: int = 0  # That version of RoCE does not reach it.
    mr_failure_after: int = 0  # It runs out of regions sooner than it says.
    bytes_per_second: int = 0


BUSY_TURN = 0.0024  # A launch and its wait beside a busy process, as measured on an H200.


@dataclass
class Gpu:
    switch: int = 0
    generation: int = 9
    memory_bytes: int = 80 * 2**30
    dma_buf: bool = True
    linked: bool = True  # GPUs that both are can reach each other's memory.
    pins: bool = True  # It can pin a process's own pages.
    pins_read_only: bool = True
    orders_rdma_writes: bool = False  # Otherwise what a NIC writes is seen only after a flush.
    driver: int = 0  # The first GPU's, as cuDriverGetVersion gives it. By default, the build's own.
    exclusive: bool = False  # Its compute mode.
    mig: bool = False
    # What is slow, and what is scarce. The rates are a little under an H200's.
    turn_seconds: float = 0.0  # Each wait takes this as well. Beside a busy process, BUSY_TURN.
    pcie_bytes_per_second: float = 50e9
    device_bytes_per_second: float = 3e12  # Of reads and writes together.
    taken_bytes: int = 0  # By a process that the test does not run.
    window_bytes: int = 2**37  # BAR1. As before release 570, each dma-buf takes its own room there.
    # Faults.
    imports: bool = True  # Other processes' memory.
    largest_allocation: int = 2**40  # Zero leaves no room even for a context.
    behind_acs: bool = False  # Registration works, and then no NIC can write to it.
    corrupt: bool = False  # What NICs write to it is damaged, except probes.
    failed: bool = False
    hung: bool = False  # The daemon's cuInit does not return.


def roce(name, ip, prefix=24, **fields):
    """With the usual table: link-local first, and each address as v1 and then v2."""
    local = f"fe80::{next(_serials):x}"
    gids = [
        Gid(0, local, 1, 64),
        Gid(1, local, 2, 64),
        Gid(2, ip, 1, prefix),
        Gid(3, ip, 2, prefix),
    ]
    subnet = str(ipaddress.ip_interface(f"{ip}/{prefix}").network)
    defaults = {"wiring": subnet, "interface": f"eth-{name}", "gids": gids}
    return Nic(name, "roce", **defaults | fields)


def infiniband(name, wiring="ib", **fields):
    lid = next(_serials)
    return Nic(name, "infiniband", wiring, lid=lid, gids=[Gid(0, f"fe80::{lid:x}")], **fields)


def iwarp(name, ip, driver="erdma", **fields):
    gids = [Gid(0, ip)]
    return Nic(name, "iwarp", "vpc", driver, f"eth-{name}", gids, mtu=1024, gbps=100, **fields)


def efa(name, wiring="p5 in one group", **fields):
    defaults = {"gids": [Gid(0, f"fe80::{next(_serials):x}")], "gbps": 100, "device_id": 0xEFA1}
    return Nic(name, "efa", wiring, "efa", **defaults | fields)


class Host:
    def __init__(
        self,
        folder,
        name,
        nics,
        *,
        without=(),
        memlock=0,
        libfabric=2,
        gpus=(),
        peermem=False,
        libfabric_cuda=True,
        huge_pages=True,
        pcie=None,
    ):
        self.name = name
        self.nics = {nic.name: nic for nic in nics}
        self.gpus = list(gpus)
        self.pcie = pcie or topology.Pcie()
        without = without if gpus else [*without, "libcuda.so.1"]
        self._folder = Path(folder, f"host-{name}")
        self._wire = Path(folder, "wire")
        self._wire.mkdir(exist_ok=True)
        self._profile = {
            "name": name,
            "folder": str(self._folder),
            "wire": str(self._wire),
            "libraries": [library for library in LIBRARIES if library not in without],
            "memlock": memlock,
            "libfabric": str(LIBFABRICS[libfabric]),
            "peermem": peermem,
            "huge_pages": huge_pages,
            "libfabric_cuda": libfabric_cuda,
        }
        self.variables = {
            "LD_PRELOAD": str(DOUBLES),
            "MODELLED_HOST": str(self._folder / "profile.json"),
            "SYSFS_PATH": str(self._folder / "sys"),
            "HWLOC_XMLFILE": str(self._folder / "topology.xml"),
            "ASAN_OPTIONS": "verify_asan_link_order=0",
        }
        if self.pcie.is_in_nccl_file:
            self.variables["NCCL_TOPO_FILE"] = str(self._folder / "nccl.xml")
        if any(nic.kind == "efa" for nic in nics):
            self._add_efa(libfabric)
        self._write("log", "")
        if peermem:
            self._write("sys/module/nvidia_peermem/version", 1)
        self._save()

    def change(self, nic, **fields):
        """Takes effect at once, even on running programs."""
        self.nics[nic] = dataclasses.replace(self.nics[nic], **fields)
        self._save()

    def change_gpu(self, number, **fields):
        self.gpus[number] = dataclasses.replace(self.gpus[number], **fields)
        self._save()

    def install_gpu(self, gpu):
        """Adds a GPU and its driver's library, as an installer does some time after the boot."""
        self.gpus.append(gpu)
        self._profile["libraries"].append("libcuda.so.1")
        self._save()

    def log(self, word):
        """Returns the rest of each line that the doubles logged under that word, split."""
        lines = (self._folder / "log").read_text().splitlines()
        return [line.split()[1:] for line in lines if line.split()[:1] == [word]]

    def bytes_read(self, word="read"):
        """Returns what each NIC has read, or read "to_gpu", less greetings and probes."""
        totals = {}
        for nic, size, *_ in self.log(word):
            if int(size) not in (1, 32 * 1024):
                totals[nic] = totals.get(nic, 0) + int(size)
        return totals

    def _add_efa(self, release):
        if not LIBFABRICS[release].exists():
            missing(f"there is no libfabric {release}; see docs/contributing.md")
        self.variables["LD_PRELOAD"] = f"{EFA_DOUBLE} {DOUBLES}"
        self._write("sys/class/infiniband_verbs/abi_version", 6)
        (self._folder / "sys/bus/pci/drivers/efa").mkdir(parents=True)

    def _write(self, path, value):
        target = self._folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.with_name(".new").write_text(f"{value}\n")
        target.with_name(".new").replace(target)

    def _save(self):
        for number, nic in enumerate(self.nics.values()):
            for gid in nic.gids:
                (self._wire / f"address-{gid.ip}").write_text(nic.wiring)
            if nic.in_sysfs:
                self._describe(number, nic)
            else:
                shutil.rmtree(self._folder / "sys/class/infiniband" / nic.name, ignore_errors=True)
        nics = [dataclasses.asdict(nic) for nic in self.nics.values()]
        gpus = [
            dataclasses.asdict(gpu) | {"pci_address": topology.pci_address(gpu.switch, 31 - number)}
            for number, gpu in enumerate(self.gpus)
        ]
        devices = collections.defaultdict(list)
        for nic in self.nics.values():
            devices[nic.switch].append((topology.NIC, self._pci_address(nic)))
        for gpu in gpus:
            devices[gpu["switch"]].append((topology.GPU, gpu["pci_address"]))
            socket = self.pcie.socket_of(gpu["switch"])
            self._write(f"sys/bus/pci/devices/{gpu['pci_address']}/numa_node", socket)
        self._write("topology.xml", self.pcie.to_hwloc(devices))
        self._write("nccl.xml", self.pcie.to_nccl(devices))
        self._write("profile.json", json.dumps(self._profile | {"nics": nics, "gpus": gpus}))

    def _pci_address(self, nic):
        neighbours = [other.name for other in self.nics.values() if other.switch == nic.switch]
        return topology.pci_address(nic.switch, neighbours.index(nic.name))

    def _describe(self, number, nic):
        device = f"sys/class/infiniband/{nic.name}"
        link = self._folder / device / "device"
        if not link.is_symlink():
            function = self._folder / "sys/devices" / self._pci_address(nic)
            for folder in (function, link.parent):
                folder.mkdir(parents=True, exist_ok=True)
            link.symlink_to(function)
        vendor, model = PCI_IDS[nic.driver]
        files = {
            f"sys/class/infiniband_verbs/uverbs{number}/ibdev": nic.name,
            f"sys/class/infiniband_verbs/uverbs{number}/abi_version": (
                6 if nic.provider == "mismatched" else 1
            ),
            f"{device}/node_type": {"iwarp": "4: RNIC", "efa": "7: unspecified"}.get(
                nic.kind, "1: CA"
            ),
            f"{device}/node_guid": "0000:0000:0000:0000",
            f"{device}/device/vendor": f"{vendor:#06x}",
            f"{device}/device/device": f"{nic.device_id or model:#06x}",
            f"{device}/device/numa_node": nic.numa_node,
            f"{device}/ports/1/rate": f"{nic.gbps} Gb/sec (4X EDR)",
            f"{device}/ports/1/link_layer": {"infiniband": "InfiniBand", "efa": "Unknown"}.get(
                nic.kind, "Ethernet"
            ),
        }
        for gid in nic.gids if nic.kind == "roce" else ():
            kind = "RoCE v2" if gid.version == 2 else "IB/RoCE v1"
            files[f"{device}/ports/1/gid_attrs/types/{gid.index}"] = kind
            files[f"{device}/ports/1/gid_attrs/ndevs/{gid.index}"] = nic.interface
        if nic.kind == "efa":
            files[f"{device}/ports/1/hw_counters/rdma_read_bytes"] = 0
        stack = [nic.interface, *nic.lower]
        for upper, lower in itertools.pairwise(stack):
            files[f"sys/class/net/{upper}/lower_{lower}/operstate"] = "up"
        if nic.bond:
            files[f"sys/class/net/{stack[-1]}/bonding/slaves"] = " ".join(nic.bond)
            files[f"sys/class/net/{stack[-1]}/bonding/mode"] = nic.bond_mode
        for name, state in nic.bond.items():
            files[f"sys/class/net/{name}/operstate"] = state
            files[f"sys/class/net/{name}/speed"] = nic.gbps * 1000 if state == "up" else -1
        for path, value in files.items():
            self._write(path, value)
        driver = self._folder / device / "device/driver"
        if not driver.is_symlink():
            driver.symlink_to(f"../../bus/pci/drivers/{nic.driver}")
