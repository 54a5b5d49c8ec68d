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
from tests.bench.deltas import ALL, TWO_PER_CENT
from tests.bench.node import ROUNDS
from tests.bench.peers import mooncake_engine, nixl_engine, routes
from tests.bench.peers.isolation import loopback_bytes, require_isolation
from tests.bench.targets import WARM_UPS, Targets
from tests.bench.workload import medians
from tests.python.ranks import Ranks
from tools.cluster import Cluster

ENGINES = (mooncake_engine.Mooncake, nixl_engine.Nixl)
TORCHSTORE_SECONDS = 240


class NotRunError(Exception):
    pass


def summarise(measure, *, sends_all=True):
    """A step runs from the first push to the last install."""
    before = loopback_bytes()
    spans, held = zip(*measure(), strict=True)
    crossed = (loopback_bytes() - before) / torch_routes.STEPS
    if sends_all:
        assert crossed >= torch_routes.MODEL_BYTES, f"only {crossed:.0f} bytes a step used TCP"
    trainer, server = (
        statistics.median(list(map(max, *(held[rank] for rank in side)))[WARM_UPS:])
        for side in (torch_routes.TRAINERS, torch_routes.SERVERS)
    )
    seconds = statistics.median(torch_routes.step_seconds(spans)[WARM_UPS:])
    return {"seconds": seconds, "trainer": trainer, "server": server, "crossed": crossed}


def report(title, rounds):
    """Returns the median seconds of a step."""
    step, times = medians(rounds), [each["seconds"] for each in rounds]
    print(
        f"  {title}: {step['seconds']:.3f} s ({min(times):.3f} to {max(times):.3f}); "
        f"trainer held {step['trainer']:.3f} s, inference {step['server']:.3f} s; "
        f"{step['crossed'] / 1e9:.2f} GB on loopback",
        flush=True,
    )
    return step["seconds"]


@contextmanager
def fresh_ranks():
    """So that no engine's threads or settings are left over for the next."""
    with tempfile.TemporaryDirectory() as folder, Ranks(4, f"{folder}/store") as ranks:
        yield ranks


def time_rdmad(change_one_in):
    with fresh_ranks() as ranks, Cluster() as cluster:
        sockets = [cluster.node(name, "--transports=tcp").socket for name in ("a", "b")]
        return summarise(
            lambda: ranks.run(routes.through_rdmad, *sockets, change_one_in),
            sends_all=change_one_in == ALL,
        )


def release_of(package):
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        raise NotRunError(f"{package} is not installed") from None


def time_engine(engine, route):
    """An engine sends every byte, so its time does not depend on how many have changed."""
    release_of(engine.PACKAGE)
    with fresh_ranks() as ranks:

        def measure():
            try:
                return ranks.run(route, engine, engine.TUNING)
            except (AssertionError, EOFError) as error:
                raise NotRunError(str(error) or "a rank died") from None

        return summarise(measure)


def take_turns(targets):
    """A shared machine's speed drifts. Returns rdmad's rounds, and each engine's by route."""
    ours = {ALL: [], TWO_PER_CENT: []}
    theirs = {engine: {routes.live_to_live: [], routes.through_staging: []} for engine in ENGINES}
    for _ in range(ROUNDS):
        for change_one_in, rounds in ours.items():
            rounds.append(time_rdmad(change_one_in))
        for engine in list(theirs):
            try:
                for route, rounds in theirs[engine].items():
                    rounds.append(time_engine(engine, route))
            except NotRunError as error:
                targets.check(f"faster than {engine.NAME}", f"it WOULD NOT RUN: {error}", False)
                del theirs[engine]
    return ours, theirs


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
    ours, engines = take_turns(targets)
    print("rdmad, with snapshot, staging and checksums")
    dense, sparse = report("all changed", ours[ALL]), report("2% changed", ours[TWO_PER_CENT])
    for engine, rounds in engines.items():
        print(f"{release_of(engine.PACKAGE)}, with no checksum")
        live = report("live to live", rounds[routes.live_to_live])
        staged = report("with snapshot and staging", rounds[routes.through_staging])
        targets.at_least("all changed, speed against it with staging", staged / dense, 1.15)
        print(f"  all changed, speed against it live to live, not a target: {live / dense:.2f}x")
        check_faster(targets, "it live to live, with 2% changed", sparse, min(live, staged))
    try:
        print(f"{release_of('torchstore')} on {release_of('torchmonarch')}", flush=True)
        # Monarch does not use TCP between the processes of one host, whatever it is told.
        theirs = report("put and get, no checksum", [summarise(run_torchstore, sends_all=False)])
        check_faster(targets, "TorchStore", dense, theirs)
    except NotRunError as error:
        print(f"  TorchStore WOULD NOT RUN: {error}")
    return int(targets.missed)


if __name__ == "__main__":
    sys.exit(main())
