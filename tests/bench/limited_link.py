"""A link from a new network namespace to this one, whose rate the kernel limits.

This process must be in a namespace of its own already. Many kernels lack netem, so a link with a
delay is two TUN devices, and a thread that holds each packet. TCP sees the whole round trip.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from pathlib import Path

NEAR, FAR = "10.0.0.1", "10.0.0.2"
MTU = 9000  # Headers then take 0.7% of the link. At 1500 they would take 4.4%.
BURST_SECONDS = 0.002
TUN = Path("/dev/net/tun")
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def run(command, launcher=()):
    subprocess.run([*launcher, *command.split()], check=True)


def carry_packets(first, second, delay_seconds, stop):
    in_flight = collections.deque()
    while not stop.is_set():
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else 0.1
        for end in select.select([first, second], [], [], wait)[0]:
            other = second if end == first else first
            in_flight.append((time.monotonic() + delay_seconds, other, os.read(end, MTU)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, end, packet = in_flight.popleft()
            with contextlib.suppress(OSError):  # A device that is not yet up drops it.
                os.write(end, packet)


@contextlib.contextmanager
def delayed_pair(delay_seconds):
    with TUN.open("r+b", 0) as near, TUN.open("r+b", 0) as far:
        for end, name in ((near, b"near"), (far, b"far")):
            fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", name, IFF_TUN | IFF_NO_PI))
        stop = threading.Event()
        carrier = threading.Thread(
            target=carry_packets, args=(near.fileno(), far.fileno(), delay_seconds, stop)
        )
        carrier.start()
        try:
            yield
        finally:
            stop.set()
            carrier.join()


@contextlib.contextmanager
def limited_link(bits_per_second, round_trip_seconds):
    """Yields a launcher for commands at the far end."""
    if subprocess.check_output(["ip", "-brief", "link", "show", "up"]):
        raise SystemExit("This needs a new network namespace. Use ./dev bench links.")
    with contextlib.ExitStack() as stack:
        keeper = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo && exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        keeper.stdout.readline()  # Its namespace is there.
        at_far_end = ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"]
        if round_trip_seconds:
            stack.enter_context(delayed_pair(round_trip_seconds / 2))
        else:
            run("ip link add name near type veth peer name far")
        run(f"ip link set dev far netns {keeper.pid}")
        burst_bytes = int(bits_per_second / 8 * BURST_SECONDS)
        limit = f"tbf rate {bits_per_second}bit burst {burst_bytes} latency 10ms"
        for device, address, launcher in (("near", NEAR, ()), ("far", FAR, at_far_end)):
            run("ip link set dev lo up", launcher)
            run(f"ip address add {address}/24 dev {device}", launcher)
            run(f"ip link set dev {device} mtu {MTU} txqueuelen 10000 up", launcher)
            run(f"tc qdisc add dev {device} root {limit}", launcher)
        yield at_far_end
