"""How much of a limited link a transfer uses, with every byte changed.

A transfer runs from the end of the last push to the start of the last install. So it includes the
commit and every control message, but not the two copies, during which nothing can be sent.
"""

import dataclasses
import json
import subprocess
import sys

from tests.bench import plain_tcp
from tests.bench.limited_link import FAR, NEAR, limited_link
from tests.bench.node import ROUNDS
from tests.bench.targets import WARM_UPS
from tests.bench.workload import medians, run_workload
from tools.cluster import ROOT, Cluster

GIGABIT = 10**9
LEAST_SHARE = 0.95


@dataclasses.dataclass(frozen=True)
class Case:
    gigabits: int
    round_trip_ms: int = 0
    layers: int = 0  # Of the workload. Zero is the whole model.
    steps: int = 1  # In each round, after its warm-up.
    streams: tuple = (1, 4)  # Plain TCP's time is that of the best.


CASES = (
    Case(gigabits=1, layers=8),
    Case(gigabits=10, steps=5),
    # One stream's send buffer holds less than this link does.
    Case(gigabits=1, round_trip_ms=80, streams=(4, 8)),
)


def measure_round(case, daemons, plain_sender):
    step = run_workload(daemons, layers=case.layers, steps=WARM_UPS + case.steps)
    daemons[0].ctl("rm", "reference")
    plain = min(plain_tcp.time_transfer(plain_sender, step["bytes"], n) for n in case.streams)
    return step | {"plain_seconds": plain}


def measure_here(case):
    """The trainer's node is at the far end, and hosts the catalog."""
    flags = ("--transports=tcp", "--insecure")
    with (
        limited_link(case.gigabits * GIGABIT, case.round_trip_ms / 1000) as at_far_end,
        plain_tcp.sender(at_far_end, FAR) as plain_sender,
        Cluster() as cluster,
    ):
        trainer = cluster.launch("trainer", f"--listen={FAR}:0", *flags, launcher=at_far_end)
        trainer.wait_ready()
        cluster.alone("inference", f"--listen={NEAR}:0", f"--join={trainer.address}", *flags)
        return medians([measure_round(case, cluster.daemons, plain_sender) for _ in range(ROUNDS)])


def measure_in_namespace(case):
    program = [sys.executable, "-m", __spec__.name, json.dumps(dataclasses.asdict(case))]
    command = ["unshare", "--map-root-user", "--net", *program]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def bench_links(targets):
    for case in CASES:
        distance = f", with a round trip of {case.round_trip_ms} ms" if case.round_trip_ms else ""
        print(f"A link of {case.gigabits} Gb/s{distance}", flush=True)
        step = measure_in_namespace(case)
        ours, plain = (
            8 * step["bytes"] / GIGABIT / step[way] for way in ("transfer_seconds", "plain_seconds")
        )
        print(
            f"  {step['bytes'] / 1e9:.2f} GB in {step['transfer_seconds']:.3f} s of a step's "
            f"{step['seconds']:.3f} s: {ours:.3f} Gb/s; plain TCP: {plain:.3f} Gb/s"
        )
        what, ceiling = ("plain TCP", plain) if case.round_trip_ms else ("the link", case.gigabits)
        share = ours / ceiling
        targets.check(f"at least {LEAST_SHARE:.0%} of {what}", f"{share:.1%}", share >= LEAST_SHARE)


if __name__ == "__main__":
    print(json.dumps(measure_here(Case(**json.loads(sys.argv[1])))))
