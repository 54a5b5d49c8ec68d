"""rdmad over TCP beside Mooncake, NIXL and TorchStore. isolation.py starts this."""

import importlib.metadata
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.bench import torch_routes
from tests.bench.peers import mooncake_engine, nixl_engine, routes
from tests.bench.peers.isolation import loopback_bytes, require_isolation
from tests.bench.targets import WARM_UPS, Targets
from tests.python.ranks import Ranks
from tools.cluster import Cluster

TORCHSTORE_SECONDS = 240


class NotRunError(Exception):
    pass


def report(title, measure, *, over_tcp=True):
    """Returns the median time from the first push to the last install."""
    before = loopback_bytes()
    spans, held = zip(*measure(), strict=True)
    crossed = (loopback_bytes() - before) / torch_routes.STEPS
    if over_tcp:
        assert crossed >= torch_routes.MODEL_BYTES, f"only {crossed:.0f} bytes a step used TCP"
    steps = torch_routes.step_seconds(spans)[WARM_UPS:]
    trainer, server = (
        statistics.median(list(map(max, *(held[rank] for rank in side)))[WARM_UPS:])
        for side in (torch_routes.TRAINERS, torch_routes.SERVERS)
    )
    seconds = statistics.median(steps)
    print(
        f"  {title}: {seconds:.3f} s ({min(steps):.3f} to {max(steps):.3f}); "
        f"trainer held {trainer:.3f} s, inference {server:.3f} s; "
        f"{crossed / 1e9:.2f} GB on loopback",
        flush=True,
    )
    return seconds


@contextmanager
def fresh_ranks():
    """So that no engine's threads or settings are left over for the next."""
    with tempfile.TemporaryDirectory() as folder, Ranks(4, f"{folder}/store") as ranks:
        yield ranks


def time_rdmad():
    with fresh_ranks() as ranks, Cluster() as cluster:
        sockets = [cluster.node(name, "--transports=tcp").socket for name in ("a", "b")]
        return report(
            "rdmad, with snapshot, staging and checksums",
            lambda: ranks.run(routes.through_rdmad, *sockets),
        )


def release_of(package):
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        raise NotRunError(f"{package} is not installed") from None


def time_engine(engine):
    """Returns the seconds from live tensors to live tensors, and those through staging."""
    print(release_of(engine.PACKAGE), flush=True)

    def measure(route):
        with fresh_ranks() as ranks:
            try:
                return ranks.run(route, engine, engine.TUNING)
            except (AssertionError, EOFError) as error:
                raise NotRunError(str(error) or "a rank died") from None

    return (
        report("live to live, no checksum", lambda: measure(routes.live_to_live)),
        report(
            "with snapshot and staging, no checksum",
            lambda: measure(routes.through_staging),
        ),
    )


def run_torchstore():
    program = "from tests.bench.peers.torchstore_route import main; main()"
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        result = Path(folder, "result")
        command = [sys.executable, "-c", program, result]
        with subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as child:
            try:
                child.wait(TORCHSTORE_SECONDS)
            except subprocess.TimeoutExpired:
                raise NotRunError(f"it took over {TORCHSTORE_SECONDS} s") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        if not result.exists():
            log.seek(0)
            raise NotRunError(log.read()[-1000:].strip())
        return json.loads(result.read_text())


def check_faster(targets, name, ours, theirs):
    targets.check(f"faster than {name}", f"{theirs / ours:.2f}x as fast", ours < theirs)


def main():
    require_isolation()
    targets = Targets()
    ours = time_rdmad()
    for engine in (mooncake_engine.Mooncake, nixl_engine.Nixl):
        try:
            live, staged = time_engine(engine)
        except NotRunError as error:
            targets.check(f"faster than {engine.NAME}", f"it WOULD NOT RUN: {error}", False)
            continue
        check_faster(targets, engine.NAME, ours, min(live, staged))
        print(f"  against it with snapshot and staging, not a target: {staged / ours:.2f}x as fast")
    try:
        print(f"{release_of('torchstore')} on {release_of('torchmonarch')}", flush=True)
        # Monarch does not use TCP between the processes of one host, whatever it is told.
        theirs = report("put and get, no checksum", run_torchstore, over_tcp=False)
        check_faster(targets, "TorchStore", ours, theirs)
    except NotRunError as error:
        print(f"  TorchStore WOULD NOT RUN: {error}")
    return int(targets.missed)


if __name__ == "__main__":
    sys.exit(main())
