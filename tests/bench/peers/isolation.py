"""Keeps the peers off every network.

They listen on all addresses, and carry plugins for cloud stores and for telemetry. So they run in
a network namespace that has only loopback, whose counters are then theirs alone.
"""

import os
import socket
import subprocess
from pathlib import Path

from tools.cluster import ROOT

PYTHON = ROOT / ".cache" / "peers" / "bin" / "python"


def isolated(*command):
    """Returns a command line. Monarch listens wherever the host's name leads."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'ip link set lo up && hostname localhost && exec "$@"'
    return ["unshare", *user, "--net", "--uts", "sh", "-c", script, "sh", *map(str, command)]


def has_only_loopback():
    """A new namespace may also have the kernel's idle tunnel devices, which lead nowhere."""
    links = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
    return [line.split()[0] for line in links.splitlines()] == ["lo"]


def require_isolation():
    if not has_only_loopback() or socket.gethostname() != "localhost":
        raise SystemExit("The peers run only where there is just loopback. Use ./dev bench peers.")


def loopback_bytes():
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    counters = dict(line.strip().split(":") for line in lines[2:])
    return int(counters["lo"].split()[0])


def bench_peers(targets):
    print("Against other transfer engines, over TCP, where there is only loopback", flush=True)
    trial = subprocess.run(isolated(PYTHON, "-c", ""), capture_output=True, text=True)
    if trial.returncode != 0:
        targets.check("the peers, in a namespace", f"not run: {trial.stderr.strip()}", False)
        return
    comparison = subprocess.run(isolated(PYTHON, "-m", "tests.bench.peers.compare"), cwd=ROOT)
    targets.missed |= comparison.returncode != 0
