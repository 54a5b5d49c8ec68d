"""Syncs 8 GB at the default budget, on an idle GPU and beside a process that keeps it busy.

With RDMAD_TEST_DEVICE=double, no such process is started, and no time means anything.
"""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import libcuda
from cluster import Cluster
from targets import WARM_UPS, Targets

HERE = Path(__file__).parent
IS_REHEARSAL = os.environ.get("RDMAD_TEST_DEVICE") == "double"
MOST_BYTES = 8_000_000_000
STEPS = 1 if IS_REHEARSAL else 3
TRAINING_SECONDS = 0 if IS_REHEARSAL else 2
LEAVING_SECONDS = 15

BUSY = """
import select, sys, torch
device, size = sys.argv[1], int(sys.argv[2])
a = torch.ones(size, size, device=device, dtype=torch.bfloat16)
(a @ a).sum().item()
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    [a @ a for _ in range(20)][-1].sum().item()
"""
LAUNCH = """
import statistics, time, torch
a, times = torch.ones(1, device="cuda"), []
for _ in range(500):
    began = time.perf_counter()
    a.add_(1)
    torch.cuda.synchronize()
    times.append(time.perf_counter() - began)
print(statistics.median(times))
"""


@contextlib.contextmanager
def helper(gpu, *arguments):
    """A process that sees only that GPU, from when it has printed a line until the block ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=variables, **pipes
    ) as process:
        assert process.stdout.readline(), "a helper did not start"
        yield process
    assert process.returncode == 0, f"a helper ended with {process.returncode}"


def ask(rank, command, step):
    print(command, step, file=rank.stdin, flush=True)
    return json.loads(rank.stdout.readline())


@contextlib.contextmanager
def job(nodes, gpus, size_bytes):
    """Gives a function that runs more steps and returns their figures, and the server."""
    with contextlib.ExitStack() as stack:
        trainer, server = (
            stack.enter_context(helper(gpu, HERE / "sync_rank.py", node.socket, size_bytes, role))
            for node, gpu, role in zip(nodes, gpus, ("trainer", "server"), strict=True)
        )
        versions = iter(range(1, 100))

        def run(count):
            steps = []
            for _, step in zip(range(count), versions, strict=False):
                time.sleep(TRAINING_SECONDS)
                steps.append(
                    {"step": step} | ask(trainer, "push", step) | ask(server, "pull", step)
                )
            return steps

        yield run, server


def bar1_bytes():
    """Of all GPUs, or None."""
    if shutil.which("nvidia-smi") is None:
        return None
    text = subprocess.check_output(["nvidia-smi", "-q", "-d", "MEMORY"], text=True)
    used = re.findall(r"BAR1 Memory Usage.*?Used\s*: (\d+) MiB", text, re.DOTALL)
    return sum(map(int, used)) * 2**20 if used else None


def measure_on_gpus(cluster, size_bytes):
    nodes = [cluster.node("a"), cluster.node("b")]
    described = nodes[0].ctl("doctor")["cuda"]["gpus"]
    # The trainer has the first GPU and the server the last, so that their NICs may differ.
    gpus = [str(n) if IS_REHEARSAL else described[n]["uuid"] for n in (0, len(described) - 1)]
    figures = {"rungs": [{p["rung"] for p in described[n]["paths"]} for n in (0, -1)]}
    empty, bar1 = libcuda.memory_info()[0], bar1_bytes()
    with job(nodes, gpus, size_bytes) as (run, _):
        before = libcuda.memory_info()[0]
        figures["warm_up"], figures["idle"] = run(WARM_UPS), run(STEPS)
        figures["daemons"] = gpus.count(gpus[0])
        figures["extra_bytes"] = before - libcuda.memory_info()[0]
        figures["bar1_bytes"] = None if bar1 is None else bar1_bytes() - bar1
        with contextlib.ExitStack() as stack:
            for gpu in () if IS_REHEARSAL else set(gpus):
                stack.enter_context(helper(gpu, "-c", BUSY, "cuda", 8192))
                launch = subprocess.check_output([sys.executable, "-c", LAUNCH], text=True)
                figures["launch"] = max(figures.get("launch", 0), float(launch))
            figures["busy"] = run(STEPS)
    deadline = time.monotonic() + LEAVING_SECONDS
    while (left := empty - libcuda.memory_info()[0]) > 0 and time.monotonic() < deadline:
        time.sleep(0.1)
    return figures | {"left_bytes": max(left, 0), "gpus": gpus}


def measure_pinned(cluster, gpu, size_bytes):
    node = cluster.alone("c", "--gpu-memory=0")
    with job([node, node], [gpu, gpu], size_bytes) as (run, server):
        steps = run(WARM_UPS + STEPS)[WARM_UPS:]
        last = steps[-1]["step"]
        times = {way: min(ask(server, way, last) for _ in "ab") for way in ("read", "memcpy")}
    return times | {"pinned": steps}


def median(steps, field):
    return statistics.median(step[field] for step in steps)


def judge(figures):
    """Prints the figures, and returns whether a target was missed."""
    targets = Targets()
    steps = [step for kind in ("warm_up", "idle", "busy") for step in figures[kind]]
    size = steps[0]["bytes"]
    print(f"{size / 1e9:.2f} GB by {', '.join(steps[-1]['transports'])}")
    for kind in ("idle", "busy", "pinned"):
        times = (
            f"{t} {median(figures[kind], t) * 1e3:.1f} ms" for t in ("stall", "transfer", "pause")
        )
        print(f"  {kind}: {', '.join(times)}")
    if "launch" in figures:
        print(f"  a launch and its wait beside the busy process: {figures['launch'] * 1e3:.2f} ms")
    extra = figures["extra_bytes"] / figures["daemons"]
    print(f"  extra GPU memory for each daemon: {extra / 1e9:.2f} GB")

    equal = [step["equal"] for step in steps + figures["pinned"]]
    targets.check("steps with equal bytes", f"{sum(equal)} of {len(equal)}", all(equal))
    on_gpu = [step["pushed_on_gpu"] == step["staged_on_gpu"] == size for step in steps]
    targets.check("steps on the GPUs at both ends", f"{sum(on_gpu)} of {len(on_gpu)}", all(on_gpu))

    has_rdma = any(figures["rungs"])
    faults = sorted({step["host_staging"] for step in steps} - {""})
    is_direct = all(rungs - {"host"} for rungs in figures["rungs"]) and steps[-1]["transports"] != [
        "tcp"
    ]
    rung = "host, as there is no RDMA NIC" if not has_rdma else "GPUDirect" if is_direct else "host"
    targets.check("the rung", " ".join([rung, *faults]), not faults and (is_direct or not has_rdma))
    if has_rdma and figures["bar1_bytes"] is not None:
        targets.at_most(
            "BAR1 taken, against the two extents", figures["bar1_bytes"] / (2 * size), 1.25
        )
    else:
        print("  BAR1: not shown, as that takes an RDMA NIC and nvidia-smi")
    left = figures["left_bytes"]
    targets.check(
        "GPU memory left when the job has gone", f"{left / 1e6:.0f} MB", left < size / 100
    )

    slowing = median(figures["busy"], "transfer") / median(figures["idle"], "transfer")
    targets.at_most("the transfer beside a busy process", slowing, 1.25)
    unpinned = " ".join(sorted({step["host_staging"] for step in figures["pinned"]}))
    targets.check("a reader's read-only memory is pinned", unpinned or "yes", not unpinned)
    memcpy = figures["memcpy"]
    pause = median(figures["pinned"], "pause")
    targets.at_least("an install from pinned memory, against cudaMemcpy", memcpy / pause, 0.85)
    targets.at_least("CUDA tensors through a window, likewise", memcpy / figures["read"], 0.75)
    return targets.missed


def main():
    size_bytes = min(MOST_BYTES, libcuda.memory_info()[1] * 19 // 200)
    with Cluster() as cluster:
        figures = measure_on_gpus(cluster, size_bytes)
    with Cluster() as cluster:
        figures |= measure_pinned(cluster, figures["gpus"][0], size_bytes)
    return int(judge(figures))


if __name__ == "__main__":
    sys.exit(main())
