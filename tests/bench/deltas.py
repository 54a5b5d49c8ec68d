"""What `--delta auto` gains on a slow link, and what it costs where it cannot help."""

import json
import statistics
import subprocess
import sys

from tests.bench.workload import measure
from tools.cluster import ROOT

# The kernel limits the link, so the daemons must find out for themselves that it is slow.
SLOW_LOOPBACK = (
    "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 5ms"
)
TWO_PER_CENT, ALL = 50, 1


def on_slow_link(mode, change_one_in):
    command = f'{SLOW_LOOPBACK} && exec "$0" -m {__spec__.name} {mode} {change_one_in}'
    namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", command, sys.executable]
    return json.loads(subprocess.check_output(namespace, cwd=ROOT))


def on_fast_link(change_one_in):
    """Returns the seconds of each mode. They take turns, since the difference is small."""
    runs = {"never": [], "auto": []}
    for _ in range(3):
        for mode, times in runs.items():
            times.append(measure("tcp", f"--delta={mode}", change_one_in=change_one_in)["seconds"])
    return map(statistics.median, runs.values())


def bench_deltas(targets):
    print("Deltas, with loopback limited to 1 Gb/s", flush=True)
    whole = on_slow_link("never", TWO_PER_CENT)
    sparse, dense = on_slow_link("auto", TWO_PER_CENT), on_slow_link("auto", ALL)
    for title, step in {"whole pieces": whole, "2% changed": sparse, "all changed": dense}.items():
        print(f"  {title}: {step['wire_bytes'] / 1e6:.1f} MB in {step['seconds']:.3f} s")
    targets.at_least("fewer bytes at 2%", whole["wire_bytes"] / sparse["wire_bytes"], 15)
    targets.at_least("faster at 2%", whole["seconds"] / sparse["seconds"], 8)
    targets.at_most("time with all changed", dense["seconds"] / whole["seconds"], 1.05)

    print("Deltas, with loopback at full speed", flush=True)
    for title, change_one_in in {"2% changed": TWO_PER_CENT, "all changed": ALL}.items():
        never, auto = on_fast_link(change_one_in)
        print(f"  {title}: never {never:.3f} s, auto {auto:.3f} s")
        targets.at_most("time against never", auto / never, 1.05)


if __name__ == "__main__":
    print(json.dumps(measure("tcp", f"--delta={sys.argv[1]}", change_one_in=sys.argv[2], steps=6)))
