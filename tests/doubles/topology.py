"""A modelled host's PCIe tree, in the XML that hwloc reads in place of the real one."""

from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

SOCKETS = 2

# A class and a vendor.
NIC = ("0207", "0000")
GPU = ("0302", "10de")


def pci_address(switch, slot):
    return f"0000:{_bus(switch) + 1:02x}:{slot:02x}.0"


def _bus(switch):
    return 16 * (switch + 1)


def _sets(mask):
    kinds = ("cpuset", "complete_cpuset", "nodeset", "complete_nodeset")
    return dict.fromkeys(kinds, f"{mask:#010x}")


def _add(parent, kind, **attributes):
    return SubElement(parent, "object", type=kind, **attributes)


def _add_root(package, bus):
    buses = f"0000:[{bus:02x}-{bus + 1:02x}]"
    return _add(package, "Bridge", bridge_type="0-1", depth="0", bridge_pci=buses)


def _add_switch(root, bus):
    return _add(
        root,
        "Bridge",
        bridge_type="1-1",
        depth="1",
        bridge_pci=f"0000:[{bus + 1:02x}-{bus + 1:02x}]",
        pci_busid=f"0000:{bus:02x}:00.0",
        pci_type="0604 [0000:0000] [0000:0000] 00",
    )


@dataclass
class Pcie:
    """In each method, `devices` gives the kind and the address of each, by its switch's number."""

    switches: int = 4
    is_hidden: bool = False  # As in a virtual machine, each device seems to have its own root.
    is_in_nccl_file: bool = False

    def socket_of(self, switch):
        return switch * SOCKETS // self.switches

    def to_hwloc(self, devices):
        root = Element("topology", version="2.0")
        machine = _add(root, "Machine", os_index="0", **_sets(2**SOCKETS - 1))
        packages = []
        for socket in range(SOCKETS):
            packages.append(_add(machine, "Package", os_index=str(socket), **_sets(1 << socket)))
            for kind in ("NUMANode", "PU"):
                _add(packages[-1], kind, os_index=str(socket), **_sets(1 << socket))
        for switch, members in sorted(devices.items()):
            package, bus = packages[self.socket_of(switch)], _bus(switch)
            shared = None if self.is_hidden else _add_switch(_add_root(package, bus), bus)
            for (kind, vendor), address in members:
                parent = _add_root(package, bus) if self.is_hidden else shared
                pci_type = f"{kind} [{vendor}:0000] [0000:0000] 00"
                _add(parent, "PCIDev", pci_busid=address, pci_type=pci_type)
        header = '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
        return header + tostring(root, encoding="unicode").replace(" />", "/>")

    def to_nccl(self, devices):
        root = Element("system", version="1")
        sockets = [SubElement(root, "cpu", numaid=str(socket)) for socket in range(SOCKETS)]
        for switch, members in sorted(devices.items()):
            names = {"busid": f"ffff:ff:{switch:02x}.0", "class": "0x060400"}
            bridge = SubElement(sockets[self.socket_of(switch)], "pci", names)
            for (kind, _), address in members:
                SubElement(bridge, "pci", {"busid": address.upper(), "class": f"0x{kind}00"})
        return tostring(root, encoding="unicode")
