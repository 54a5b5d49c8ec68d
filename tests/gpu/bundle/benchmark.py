"""One rank's share of the reference workload, against the GPU's own copies and torch's."""

import json
import statistics
import subprocess
import sys
import time

import torch
from cluster import BIN
from targets import WARM_UPS, Targets

REPEATS = 21
LEAST_SHARE = 0.85


def time_foreach_copy(shapes):
    sides = [
        [torch.ones(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes] for _ in "ab"
    ]
    times = []
    for _ in range(WARM_UPS + REPEATS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        torch._foreach_copy_(*sides)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[WARM_UPS:])


def report(results, foreach):
    """Prints the figures, and returns whether a target was missed."""
    targets = Targets()
    print(f"{results['gpu']}: {len(results['shapes'])} tensors, {results['bytes'] / 1e9:.2f} GB")

    def against_memcpy(times, ours, direction):
        share = times[f"memcpy_{direction}"] / times[ours]
        figure = f"{results['bytes'] / times[ours] / 1e9:.1f} GB/s, {share:.0%}"
        targets.check(
            f"{ours}, at least {LEAST_SHARE:.0%} of a plain copy", figure, share >= LEAST_SHARE
        )

    print("With segments on the GPU")
    for ours, direction in [("snapshot", "out"), ("install", "in")]:
        against_memcpy(results["device"], ours, direction)
        ratio = foreach / results["device"][ours]
        targets.check(f"{ours}, faster than torch._foreach_copy_", f"{ratio:.2f}x", ratio > 1)
    ratio = results["device"]["snapshot_with_replicas"] / results["device"]["snapshot"]
    print(f"  a snapshot that also hashes each shard, to compare replicas: {ratio:.2f}x as long")
    print("With pinned host memory")
    for ours, direction in [
        ("snapshot", "out"),
        ("install", "in"),
        ("pieces_out", "out"),
        ("pieces_in", "in"),
    ]:
        against_memcpy(results["host"], ours, direction)
    return targets.missed


def main():
    output = subprocess.run([BIN / "gpu_bench", str(REPEATS)], stdout=subprocess.PIPE, check=True)
    results = json.loads(output.stdout)
    return int(report(results, time_foreach_copy(results["shapes"])))


if __name__ == "__main__":
    sys.exit(main())
