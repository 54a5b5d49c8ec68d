"""A modelled host's PCIe tree, in the XML that hwloc reads in place of the real one."""

from xml.etree.ElementTree import Element, SubElement, tostring

SOCKETS = 2
SWITCHES_OF_SOCKET = 2


def pci_address(switch, slot):
    return f"0000:{16 * (switch + 1) + 1:02x}:{slot:02x}.0"


def _sets(mask):
    kinds = ("cpuset", "complete_cpuset", "nodeset", "complete_nodeset")
    return dict.fromkeys(kinds, f"{mask:#010x}")


def _add(parent, kind, **attributes):
    return SubElement(parent, "object", type=kind, **attributes)


def to_xml(devices):
    """`devices` gives the class and the address of each, by its switch's number."""
    root = Element("topology", version="2.0")
    machine = _add(root, "Machine", os_index="0", **_sets(2**SOCKETS - 1))
    for socket in range(SOCKETS):
        package = _add(machine, "Package", os_index=str(socket), **_sets(1 << socket))
        for kind in ("NUMANode", "PU"):
            _add(package, kind, os_index=str(socket), **_sets(1 << socket))
        for switch in range(socket * SWITCHES_OF_SOCKET, (socket + 1) * SWITCHES_OF_SOCKET):
            bus = 16 * (switch + 1)
            buses = f"0000:[{bus:02x}-{bus + 1:02x}]"
            host = _add(package, "Bridge", bridge_type="0-1", depth="0", bridge_pci=buses)
            bridge = _add(
                host,
                "Bridge",
                bridge_type="1-1",
                depth="1",
                bridge_pci=f"0000:[{bus + 1:02x}-{bus + 1:02x}]",
                pci_busid=f"0000:{bus:02x}:00.0",
                pci_type="0604 [0000:0000] [0000:0000] 00",
            )
            for kind, address in devices.get(switch, ()):
                pci_type = f"{kind} [0000:0000] [0000:0000] 00"
                _add(bridge, "PCIDev", pci_busid=address, pci_type=pci_type)
    header = '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
    return header + tostring(root, encoding="unicode").replace(" />", "/>")
