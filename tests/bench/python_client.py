"""The Python client beside what torch itself offers."""

import statistics
import tempfile

from tests.bench import torch_routes
from tests.bench.pause import bench_pause
from tests.bench.targets import WARM_UPS
from tests.python.ranks import Ranks
from tools.cluster import ROOT, Cluster

TINY_TENSORS = 2000


def time_route(title, ranks, route, *arguments):
    """Returns the median time from the first push to the last install."""
    steps = torch_routes.step_seconds(ranks.run(route, *arguments))
    seconds = statistics.median(steps[WARM_UPS:])
    print(f"  {title}: {seconds:.3f} s", flush=True)
    return seconds


def bench_python(targets):
    print(f"From Python: {len(torch_routes.QWEN3)} DTensors, in four processes", flush=True)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs, Ranks(4, f"{tmpfs}/store") as ranks:
        with Cluster() as cluster:
            socket = cluster.alone("both").socket
            ours = time_route("rdmad, same node", ranks, torch_routes.through_rdmad, socket, socket)
        ratio = time_route("DCP on tmpfs", ranks, torch_routes.through_dcp, tmpfs) / ours
        targets.at_least("speed against DCP", ratio, 10)

        with Cluster() as cluster:
            sockets = [cluster.node(name, "--transports=tcp").socket for name in ("a", "b")]
            ours = time_route("rdmad over TCP", ranks, torch_routes.through_rdmad, *sockets)
        ratio = time_route("Gloo gather and broadcast", ranks, torch_routes.through_gloo) / ours
        targets.at_least("speed against Gloo", ratio, 4)

        with Cluster() as cluster:
            socket = cluster.alone("both").socket
            calls = ranks.run(torch_routes.time_tiny_tensors, socket, TINY_TENSORS)[0]
        for call, seconds in calls.items():
            each = statistics.median(seconds[WARM_UPS:]) / TINY_TENSORS * 1e6
            targets.check(f"{call}, under 20 us each", f"{each:.1f} us", each < 20)

    bench_pause(targets)


def bench_disk(targets):
    print("Through a shared folder, from Python", flush=True)
    with tempfile.TemporaryDirectory() as scratch, Ranks(4, f"{scratch}/store") as ranks:
        for medium, parent, least in [("tmpfs", "/dev/shm", 2), ("disk", ROOT / "build", 1)]:
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                with Cluster() as cluster:
                    flags = ["--transports=disk", "--store", folder]
                    sockets = [cluster.node(name, *flags).socket for name in ("a", "b")]
                    title = f"rdmad on {medium}"
                    ours = time_route(title, ranks, torch_routes.through_rdmad, *sockets)
                    cluster.daemons[0].ctl("rm", "m")
                ratio = (
                    time_route(f"DCP on {medium}", ranks, torch_routes.through_dcp, folder) / ours
                )
            targets.check(f"at least {least}x as fast as DCP", f"{ratio:.2f}x", ratio >= least)
