"""Reads the captures of a guest's spare cables."""

import struct
from dataclasses import dataclass

FILE_HEADER_BYTES = 24
RECORD = struct.Struct("=IIII")
VLAN, IPV4 = 0x8100, 0x0800
UDP = 17
ROCE_PORT = 4791
READ_REQUEST = 0x0C
READ_RESPONSES = range(0x0D, 0x11)


@dataclass(frozen=True)
class Packet:
    cable: int
    size: int
    vlan: int | None
    source: str
    traffic_class: int  # Without the two bits that congestion control sets.
    source_port: int
    roce_opcode: int | None


def _parse(cable, size, frame):
    kind, tag, inner = struct.unpack_from("!HHH", frame, 12)
    vlan, kind, ip = (tag & 0xFFF, inner, frame[18:]) if kind == VLAN else (None, kind, frame[14:])
    if kind != IPV4:
        return None
    payload = ip[4 * (ip[0] & 0xF) :]
    source_port, port = struct.unpack_from("!HH", payload)
    opcode = payload[8] if (ip[9], port) == (UDP, ROCE_PORT) else None
    source = ".".join(map(str, ip[12:16]))
    return Packet(cable, size, vlan, source, ip[1] & 0xFC, source_port, opcode)


class Capture:
    """The IPv4 packets that a guest sends and receives from now on. It must be idle now."""

    def __init__(self, guest):
        self._paths = guest.captures
        self._starts = {
            cable: max(FILE_HEADER_BYTES, path.stat().st_size)
            for cable, path in guest.captures.items()
        }

    def packets(self):
        found = []
        for cable, path in self._paths.items():
            data, offset = path.read_bytes(), self._starts[cable]
            while offset + RECORD.size <= len(data):
                _, _, kept, size = RECORD.unpack_from(data, offset)
                offset += RECORD.size + kept
                if offset <= len(data):
                    found.append(_parse(cable, size, data[offset - kept : offset]))
        return [packet for packet in found if packet]
