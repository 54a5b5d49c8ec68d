"""One receiving node against eight, with every node's traffic limited."""

import statistics
import time

from tests.system.helpers import Puppet
from tools.cluster import Cluster

ROWS = 256_000
MODEL_BYTES = 2 * 2 * ROWS * 256
RATE = "50MB/s"  # Low enough that two cores can carry eight such streams.
RUNS = 3


def bench_relay(targets):
    print(f"Relay: {MODEL_BYTES / 1e6:.0f} MB over TCP, each node limited to {RATE}", flush=True)
    with Cluster() as cluster:
        flags = ["--transports=tcp", f"--rate-limit={RATE}", "--keep=1"]
        source, *receivers = [cluster.node(f"node{i}", *flags) for i in range(9)]
        trainer, *readers = [Puppet(node, rows=ROWS) for node in (source, *receivers)]

        def sync(version, count):
            """Returns the seconds until all have staged it, and the copies that were sent."""
            trainer.publish(version)
            sent, began = source.bytes_sent(), time.monotonic()
            for reader in readers[:count]:
                reader.do(f"stage {version} 120")
            for reader in readers[:count]:
                reader.do("wait")
            seconds = time.monotonic() - began
            for reader in readers[:count]:
                reader.do("install", "release")
                assert reader.holds(version)
            return seconds, (source.bytes_sent() - sent) / MODEL_BYTES

        try:
            sync(1, 8)
            runs = [(sync(2 + 2 * run, 1), sync(3 + 2 * run, 8)) for run in range(RUNS)]
        finally:
            for client in (trainer, *readers):
                client.end()
    one, eight = (statistics.median(run[i][0] for run in runs) for i in (0, 1))
    models = max(run[1][1] for run in runs)
    print(f"  one receiver {one:.2f} s, eight {eight:.2f} s")
    targets.check("eight against one, at most 1.5x", f"{eight / one:.2f}x", eight <= 1.5 * one)
    targets.check("the trainer's bytes, at most 1.5x the model", f"{models:.2f}x", models <= 1.5)
