"""Records every packet of a cluster's life, in a network namespace that holds nothing else."""

import mmap
import socket
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tests.system.data_port import data_address
from tests.system.helpers import pulled
from tools import weights
from tools.cluster import ROOT, Cluster

UNSHARE = ["unshare", "--map-root-user", "--net"]

# From linux/if_packet.h.
SOL_PACKET, PACKET_RX_RING, PACKET_STATISTICS, PACKET_VERSION, TPACKET_V3 = 263, 5, 6, 10, 2
ETH_P_IP = 0x0800
BLOCK_BYTES, BLOCKS, BLOCK_MILLISECONDS = 1 << 18, 256, 60_000


class Recorder:
    """The kernel fills a ring that is large enough for everything, so no reader can fall behind."""

    def __init__(self):
        self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        self.socket.setsockopt(SOL_PACKET, PACKET_VERSION, TPACKET_V3)
        shape = (BLOCK_BYTES, BLOCKS, BLOCK_BYTES, BLOCKS, BLOCK_MILLISECONDS, 0, 0)
        self.socket.setsockopt(SOL_PACKET, PACKET_RX_RING, struct.pack("7I", *shape))
        self.ring = mmap.mmap(self.socket.fileno(), BLOCK_BYTES * BLOCKS)
        self.socket.bind(("lo", ETH_P_IP))

    def packets(self):
        statistics = self.socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 12)
        assert struct.unpack("3I", statistics)[1] == 0, "packets were dropped"
        for block in range(0, len(self.ring), BLOCK_BYTES):
            count, at = struct.unpack_from("II", self.ring, block + 12)
            for _ in range(count):
                step, size, start = struct.unpack_from("I8xI10xH", self.ring, block + at)
                yield self.ring[block + at + start : block + at + start + size]
                at += step

    def streams(self):
        """What each end of each TCP connection sent, by its port and the other's."""
        origins, streams = {}, defaultdict(bytearray)
        for packet in self.packets():
            assert packet[9] == socket.IPPROTO_TCP
            segment = packet[4 * (packet[0] & 15) :]
            source, target, sequence, header, flags = struct.unpack_from("!HHI4xBB", segment)
            if flags & 2:  # SYN
                origins[source, target] = sequence + 1
            if payload := segment[4 * (header >> 4) :]:
                at = (sequence - origins[source, target]) % 2**32
                stream = streams[source, target]
                stream.extend(bytes(max(0, at - len(stream))))
                stream[at : at + len(payload)] = payload
        return streams


def capture_sync(weights_file, folder, *flags):
    """Returns what was sent on the data ports, and on all others, in each direction."""
    folder.mkdir()
    command = [sys.executable, "-m", __name__, weights_file, folder, *flags]
    script = 'ip link set lo up && exec "$@"'
    subprocess.run([*UNSHARE, "sh", "-c", script, "sh", *command], cwd=ROOT, check=True)
    return [[path.read_bytes() for path in folder.glob(f"{kind}-*")] for kind in ("data", "other")]


def main(weights_file, folder, *flags):
    recorder = Recorder()
    with Cluster() as cluster:
        reader, trainer = (cluster.node(name, *flags) for name in ("reader", "trainer"))
        trainer.ctl("push", "policy", weights_file)
        assert pulled(reader) == weights.load(Path(weights_file))
        data_ports = {data_address(daemon)[1] for daemon in (reader, trainer)}
    for ports, stream in recorder.streams().items():
        kind = "data" if data_ports & set(ports) else "other"
        Path(folder, f"{kind}-{ports[0]}-{ports[1]}").write_bytes(stream)


if __name__ == "__main__":
    main(*sys.argv[1:])
