"""Measures rdmad beside the machine's ceilings. Only ratios within one run mean anything."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.deltas import bench_deltas
from tests.bench.encryption import bench_encryption
from tests.bench.links import bench_links
from tests.bench.node import bench_node, bench_size, bench_small, bench_warm_up
from tests.bench.peers.isolation import bench_peers
from tests.bench.python_client import bench_disk, bench_python
from tests.bench.relay import bench_relay
from tests.bench.scale import bench_busy_gpus, bench_planner, bench_scale
from tests.bench.targets import WARM_UPS, Targets, median_of
from tests.bench.verbs import bench_verbs
from tests.guests import qemu
from tests.hardware.lab import Lab, ten_ports
from tools import weights
from tools.cluster import BIN, ROOT, Cluster


def ib_read_bw(holder, reader):
    """Returns bytes a second. The tool reports mebibytes."""
    command = "ib_read_bw -d rxe0 -x 1 -s 1048576 -n 32 -F"
    holder.run(f"{command} >/dev/null 2>&1 &\nuntil ss -ltn | grep -q :18515; do sleep 0.2; done")
    table = reader.run(f"{command} {holder.address}")
    return float(re.search(r"^\s*1048576\s+\d+\s+\S+\s+(\S+)", table, re.MULTILINE)[1]) * 2**20


def bench_guests(targets):
    print("Verbs between two emulated guests (Soft-RoCE: software, not a NIC)", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        qemu.boot_pair(Path(folder), (4200, 4200)) as (holder, reader),
        qemu.running_daemons([holder, reader], "--transports verbs --devices rxe0"),
    ):
        steps = []
        for step in range(WARM_UPS + 5):
            tensors = weights.random_transformer(layers=3, hidden=640, seed=step)
            weights.save(holder.shared / "model.safetensors", tensors)
            holder.ctl("push policy model.safetensors")
            report = reader.ctl("pull policy /run/pulled")
            reader.run(f"cat {report['file']} >pulled.safetensors")
            assert weights.load(reader.shared / "pulled.safetensors") == tensors
            ours = report["bytes_by_transport"]["verbs"] / report["transfer_seconds"]
            steps.append(
                {"ours": ours, "ceiling": ib_read_bw(holder, reader) if step >= WARM_UPS else 0}
            )
    ours, ceiling = median_of(steps, "ours"), median_of(steps, "ceiling")
    print(f"  {report['bytes'] / 1e6:.0f} MB at {ours / 1e6:.1f} MB/s")
    print(f"  ceiling: ib_read_bw {ceiling / 1e6:.1f} MB/s")
    targets.check(
        "transfer phase, at least 90% of it", f"{ours / ceiling:.0%}", ours >= 0.9 * ceiling
    )


def bench_doctor(targets):
    print("doctor --peer, with no daemon, between two modelled ten-port hosts", flush=True)
    with Cluster() as cluster:
        lab = Lab(cluster)
        peer, host = lab.node("peer", ten_ports(1)), lab.host(ten_ports(2))
        times = []
        for _ in range(5):
            began = time.monotonic()
            pairs = lab.doctor(host, "--peer", peer.address)[1]["peer"]["pairs"]
            times.append(time.monotonic() - began)
    unreachable = sum("errno 110" in str(pair["findings"]) for pair in pairs)
    print(f"  {len(pairs)} pairs, of which {unreachable} wait a second for ARP")
    targets.check("the slowest of five, within 5 s", f"{max(times):.1f} s", max(times) <= 5)


def bench_kernels(_targets):
    subprocess.run([BIN / "kernels_bench", "--benchmark_min_time=1"], check=True)


def _run_offline(targets, environment, module):
    python = ROOT / ".cache" / environment / "bin" / "python"
    command = [ROOT / "tools" / "offline.sh", python, "-m", module]
    targets.missed |= subprocess.run(command, cwd=ROOT).returncode != 0


def bench_engine(targets):
    _run_offline(targets, "frameworks", "tests.bench.engine")


def bench_verl(targets):
    _run_offline(targets, "frameworks-pinned", "tests.bench.verl_sync")


def main():
    parts = {
        "kernels": bench_kernels,
        "node": bench_node,
        "warm-up": bench_warm_up,
        "links": bench_links,
        "encryption": bench_encryption,
        "small": bench_small,
        "size": bench_size,
        "deltas": bench_deltas,
        "relay": bench_relay,
        "planner": bench_planner,
        "scale": bench_scale,
        "busy-gpus": bench_busy_gpus,
        "python": bench_python,
        "engine": bench_engine,
        "verl": bench_verl,
        "disk": bench_disk,
        "doctor": bench_doctor,
        "guests": bench_guests,
        "verbs": bench_verbs,
        "peers": bench_peers,
    }
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {', '.join(parts)}")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part named {', '.join(sorted(unknown))}")
    targets = Targets()
    for name in chosen:
        parts[name](targets)
    return int(targets.missed)


if __name__ == "__main__":
    sys.exit(main())
