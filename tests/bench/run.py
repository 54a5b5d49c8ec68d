"""Measures rdmad beside the machine's ceilings. Only ratios within one run mean anything."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench.python_client import bench_disk, bench_python
from tests.bench.relay import bench_relay
from tests.bench.scale import bench_planner, bench_scale
from tests.bench.targets import WARM_UPS, Targets
from tests.guests import qemu
from tests.hardware.lab import Lab, ten_ports
from tools import weights
from tools.cluster import BIN, Cluster, finish, start

IDLE_SECONDS = 20


def median_of(steps, field):
    return statistics.median(step[field] for step in steps[WARM_UPS:])


def run_workload(title, trainer, inference, transport):
    """Returns the median seconds of a step, and the ceilings taken straight afterwards."""
    result = finish(start("workload_bench", trainer.socket, inference.socket))
    steps = result["steps"]
    assert {step["transport"] for step in steps} == {transport}
    ceilings = finish(start("ceilings_bench", result["bytes"]))
    seconds = median_of(steps, "seconds")
    print(f"{title}: {result['tensors']} tensors, {result['bytes'] / 1e9:.2f} GB")
    print(
        f"  step {seconds:.3f} s (push {median_of(steps, 'push_seconds'):.3f} s, "
        f"install {median_of(steps, 'install_seconds'):.3f} s); cold {steps[0]['seconds']:.2f} s"
    )
    print("  ceilings: " + ", ".join(f"{name} {value:.3f} s" for name, value in ceilings.items()))
    return seconds, ceilings


def cpu_seconds(daemon):
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def mebibytes_beyond_segments(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|File):\s+(\d+) kB", status))) / 1024


def measure_idle(targets, daemons):
    print(f"Idle for {IDLE_SECONDS} s after that, the worse of the two daemons")
    before = [cpu_seconds(daemon) for daemon in daemons]
    time.sleep(IDLE_SECONDS)
    share = max(cpu_seconds(d) - b for d, b in zip(daemons, before, strict=True)) / IDLE_SECONDS
    targets.check("CPU, under 1% of a core", f"{share:.2%}", share < 0.01)
    resident = max(map(mebibytes_beyond_segments, daemons))
    targets.check("memory beyond segments, under 64 MiB", f"{resident:.0f} MiB", resident < 64)


def bench_node(targets):
    with Cluster() as cluster:
        daemon = cluster.alone("both")
        seconds, ceilings = run_workload("Same node", daemon, daemon, "shm")
        ratio = seconds / (2 * ceilings["copy"])
        targets.check("against two copies, at most 2x", f"{ratio:.2f}x", ratio <= 2)
    with Cluster() as cluster:
        daemons = [cluster.node(name, "--transports=tcp") for name in ("trainer", "inference")]
        seconds, ceilings = run_workload("Two daemons over TCP", *daemons, "tcp")
        ratio = seconds / (2 * ceilings["copy"] + 2 * ceilings["checksum"] + ceilings["sendfile"])
        targets.check(
            "against two copies, two checksums and sendfile, at most 2x",
            f"{ratio:.2f}x",
            ratio <= 2,
        )
        measure_idle(targets, daemons)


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
        "transfer phase, at least 70% of it", f"{ours / ceiling:.0%}", ours >= 0.7 * ceiling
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


def main():
    parts = {
        "kernels": bench_kernels,
        "node": bench_node,
        "relay": bench_relay,
        "planner": bench_planner,
        "scale": bench_scale,
        "python": bench_python,
        "disk": bench_disk,
        "doctor": bench_doctor,
        "guests": bench_guests,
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
