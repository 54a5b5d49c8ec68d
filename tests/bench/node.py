"""Full transfers from C++, against the machine's ceilings and against each other."""

import os
import re
import tempfile
import time
from pathlib import Path

from tests.bench.targets import WARM_UPS
from tests.bench.workload import ROUTES, daemons_for, measure, medians, run_workload
from tools.cluster import finish, start

ROUNDS = 3
CEILINGS = ("copy", "checksum", "sendfile", "sync")
IDLE_SECONDS = 20
MOST_MEBIBYTES_BEYOND_SEGMENTS = 64


def cpu_seconds(daemon):
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def check_memory_beyond_segments(targets, daemons):
    def mebibytes(daemon):
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return sum(map(int, re.findall(r"Rss(?:Anon|File):\s+(\d+) kB", status))) / 1024

    resident = max(map(mebibytes, daemons))
    targets.check(
        f"memory beyond segments, under {MOST_MEBIBYTES_BEYOND_SEGMENTS} MiB",
        f"{resident:.0f} MiB",
        resident < MOST_MEBIBYTES_BEYOND_SEGMENTS,
    )


def measure_idle(targets, daemons):
    print(f"Idle for {IDLE_SECONDS} s after that, the worse of the two daemons")
    before = [cpu_seconds(daemon) for daemon in daemons]
    time.sleep(IDLE_SECONDS)
    share = max(cpu_seconds(d) - b for d, b in zip(daemons, before, strict=True)) / IDLE_SECONDS
    targets.check("CPU, under 1% of a core", f"{share:.2%}", share < 0.01)
    check_memory_beyond_segments(targets, daemons)


def measure_round(daemons):
    step = run_workload(daemons)
    daemons[0].ctl("rm", "reference")
    return step | finish(start("ceilings_bench", step["bytes"]))


def bench_node(targets):
    """A shared machine's speed drifts, so the workload and the ceilings take turns."""
    for transport, title in ROUTES.items():
        with daemons_for(transport) as daemons:
            step = medians([measure_round(daemons) for _ in range(ROUNDS)])
            print(f"{title}: {step['tensors']} tensors, {step['bytes'] / 1e9:.2f} GB")
            print(
                f"  step {step['seconds']:.3f} s (push {step['push_seconds']:.3f} s, "
                f"install {step['install_seconds']:.3f} s); the first {step['first']:.2f} s"
            )
            print("  ceilings: " + ", ".join(f"{name} {step[name]:.3f} s" for name in CEILINGS))
            copy = step["copy"]
            if transport == "tcp":
                targets.at_most("against a bare loop's sync", step["seconds"] / step["sync"], 1.15)
            else:
                targets.at_most("against two copies", step["seconds"] / (2 * copy), 1.25)
            most_stall = 1.2 if transport == "tcp" else 1.35
            targets.at_most("the stall against one copy", step["push_seconds"] / copy, most_stall)
            targets.at_most("the pause against one copy", step["install_seconds"] / copy, 1.2)
            if transport == "tcp":
                run_workload(daemons, steps=WARM_UPS + 1)
                measure_idle(targets, daemons)


def bench_warm_up(targets):
    """Each round has new daemons. A steady step is the median of the fourth to the eighth."""
    for transport, title in ROUTES.items():
        print(f"{title}, with a second's rest between steps", flush=True)
        rounds = [measure(transport, rest_ms=1000) for _ in range(ROUNDS)]
        step = medians([each | {"ratio": each["third"] / each["seconds"]} for each in rounds])
        print(
            f"  the first three steps: {step['first']:.3f}, {step['second']:.3f} and "
            f"{step['third']:.3f} s; a steady one: {step['seconds']:.3f} s"
        )
        targets.at_most("the third against a steady one", step["ratio"], 1.25)


def bench_small(targets):
    for transport, most_round_trips in {"shm": 8, "tcp": 20}.items():
        print(f"{ROUTES[transport]}, small and many, on one rank each", flush=True)
        tiny, unasked = (
            measure(transport, ranks=1, tensors=1, elements=512, steps=5000, ask_first=ask_first)
            for ask_first in (1, 0)
        )
        with tempfile.TemporaryDirectory() as folder:
            round_trip = finish(start("round_trip_bench", f"{folder}/socket"))
        print(
            f"  1 KiB: {tiny['seconds'] * 1e6:.0f} us, or {unasked['seconds'] * 1e6:.0f} us if the "
            f"reader is not yet waiting; a bare gRPC round trip: {round_trip * 1e6:.0f} us"
        )
        targets.at_most("against that", tiny["seconds"] / round_trip, most_round_trips)
        many = measure(transport, ranks=1, tensors=100_000, elements=5000)["seconds"]
        one = measure(transport, ranks=1, tensors=1, elements=100_000 * 5000)["seconds"]
        print(f"  100,000 tensors of 10 KB: {many:.3f} s; one of 1 GB: {one:.3f} s")
        targets.at_most("against that", many / one, 2)


def bench_size(targets):
    """It keeps one version, since two of 2.5 GB on each side need more memory than many have."""
    for transport, title in ROUTES.items():
        print(f"{title}, at two sizes", flush=True)
        paces = []
        for layers, steps in ((8, 28), (80, 8)):
            with daemons_for(transport, "--keep=1") as daemons:
                step = run_workload(daemons, layers=layers, steps=steps)
                paces.append(step["seconds"] / step["bytes"])
                print(f"  {step['bytes'] / 1e9:.2f} GB: {paces[-1] * 1e9:.3f} s for each GB")
                memories = [daemon.ctl("status")["memory"] for daemon in daemons]
                held = max(memory["used_bytes"] + memory["free_bytes"] for memory in memories)
                what = "segments against the kept version and the one being pushed"
                targets.at_most(what, held / (2 * step["bytes"]), 1.01)
                print(f"  fixed pools: {max(m['pool_bytes'] for m in memories) / 2**20:.0f} MiB")
                check_memory_beyond_segments(targets, daemons)
        targets.at_most("the slower's time for each byte", max(paces) / min(paces), 1.15)
