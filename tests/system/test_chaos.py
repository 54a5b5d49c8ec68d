"""A training loop of real processes, which are killed and stopped at random.

RDMAD_TEST_STEPS and RDMAD_TEST_SEED choose a longer or another run. The seed decides the faults,
and the machine where they land.
"""

import collections
import contextlib
import os
import random
import select
import signal
import threading
import time
from pathlib import Path

import pytest

from tests.system.etcd import Etcd
from tests.system.helpers import Puppet, eventually
from tools.cluster import CommandError

STEPS = int(os.environ.get("RDMAD_TEST_STEPS", "8"))
SEED = int(os.environ.get("RDMAD_TEST_SEED", "1"))
ROWS = 8000
TIMEOUT = 3
HANG = 90  # A client waits longer than its timeout for a daemon that is stopped.


class Rank:
    """A client that is started again whenever it has died."""

    def __init__(self, daemon, **layout):
        self.daemon, self.layout = daemon, layout
        self.puppet = None
        self.holds = 0

    def revive(self):
        if self.puppet is None or self.puppet.process.poll() is not None:
            self.end()
            self.puppet, self.holds = Puppet(self.daemon, rows=ROWS, **self.layout), 0

    def try_to(self, command):
        """Returns the answer, or None for an error or a death."""
        try:
            self.puppet.send(command)
            answered = select.select([self.puppet.process.stdout], [], [], HANG)[0]
            assert answered, f"`{command}` hangs on {self.daemon.name}"  # BOUNDED
            return self.puppet.answer()
        except (CommandError, BrokenPipeError) as error:
            print(f"  {self.daemon.name}: {command}: {str(error).strip() or 'died'}")
            assert self.puppet.process.poll() in (None, -signal.SIGKILL), "a client crashed"
            return None

    def end(self):
        if self.puppet:
            with contextlib.suppress(BrokenPipeError):
                self.puppet.end()


class Job:
    def __init__(self, cluster, etcd):
        self.random = random.Random(SEED)
        self.etcd = etcd
        flags = ["--transports=tcp", "--rate-limit=100MB/s"]  # So that transfers have a middle.
        flags += ["--join", etcd.url] if etcd else []
        self.daemons = [cluster.node(name, *flags) for name in ("host", "a", "b", "r1", "r2", "r3")]
        host, a, b, *replicas = self.daemons
        self.trainers = [Rank(node, rank=i, world=2) for i, node in enumerate((a, b))]
        self.readers = [Rank(node, rank=1, world=2, cut=1) for node in replicas]
        self.readers.append(Rank(host, rank=0, world=3))
        self.counts = collections.Counter()

    def choose_fault(self):
        ranks = self.trainers + self.readers
        victims = [("daemon", daemon.process) for daemon in self.daemons[1:]]
        victims += [("client", rank.puppet.process) for rank in self.random.sample(ranks, 3)]
        if self.etcd:
            victims += [("etcd", member.process) for member in self.etcd.members]
        else:
            victims += [("catalog", self.daemons[0].process)] * 3
        kind, process = self.random.choice(victims)
        delay = self.random.uniform(0, 0.15)
        pause = self.random.choices([None, 0.3, TIMEOUT + 1, 12], [20, 12, 3, 1])[0]
        print(f"  {kind} {process.pid} is", f"stopped for {pause} s" if pause else "killed")
        self.counts[f"{kind} {'stopped' if pause else 'killed'}"] += 1

        def strike():
            time.sleep(delay)
            process.send_signal(signal.SIGSTOP if pause else signal.SIGKILL)
            if pause:
                time.sleep(pause)
                process.send_signal(signal.SIGCONT)
            else:
                process.wait()

        return threading.Thread(target=strike)

    def step(self, version, faults):
        """Returns how many readers installed it."""
        print("step", version)
        self.heal()
        for trainer in self.trainers:
            trainer.try_to(f"fill {version}")
        timeout = TIMEOUT if faults else 30
        strikes = [self.choose_fault() for _ in range(faults)]
        staged = [r for r in self.readers if r.try_to(f"stage {version} {timeout}") is not None]
        for strike in strikes:
            strike.start()
        pushed = [t for t in self.trainers if t.try_to(f"push {version} {timeout}") is not None]
        installs = sum(self.install(reader, version) for reader in staged)
        for trainer in pushed:
            trainer.try_to("commit")
        for strike in strikes:
            strike.join()
        return installs

    def install(self, reader, version):
        installed = reader.try_to("install")
        reader.try_to("release")
        if installed is not None:
            assert installed == str(version)
            reader.holds = version
        assert reader.try_to(f"holds {reader.holds}") != "no"  # WHOLE, CHECKED
        self.counts["installs" if installed else "failed pulls"] += 1
        return installed is not None

    def heal(self):
        for index, member in enumerate(self.etcd.members if self.etcd else []):
            if member.process.poll() is not None:
                self.etcd.restart(index)
        for daemon in self.daemons:
            if daemon.process.poll() is not None:
                assert daemon.process.returncode == -signal.SIGKILL, "a daemon crashed"  # ALONE
                daemon.restart()
        for rank in self.trainers + self.readers:
            rank.revive()

    def end_clients(self):
        for rank in self.trainers + self.readers:
            rank.end()

    def measure_idle(self):
        """Returns what each daemon holds once the model is gone: descriptors and threads."""
        self.end_clients()
        self.daemons[0].ctl("rm", "policy")
        held = []
        for daemon in self.daemons:
            # A call that was lost in etcd's election takes seconds to time out.
            eventually(lambda node=daemon: is_empty(node.ctl("status", "--wait=30")))
            daemon.ctl("peers")  # Links are made on first use, and then kept.
        for daemon in self.daemons:
            folder = Path(f"/proc/{daemon.process.pid}")
            held.append([len(list((folder / kind).iterdir())) for kind in ("fd", "task")])
        return held


def is_empty(status):
    return status["memory"]["used_bytes"] == 0 and not status["leases"]


@pytest.mark.parametrize("catalog", ["built-in", "etcd"])
def test_no_wrong_install_no_hang_and_nothing_left(cluster, catalog):
    with contextlib.ExitStack() as stack:
        job = Job(cluster, stack.enter_context(Etcd(3)) if catalog == "etcd" else None)
        stack.callback(job.end_clients)
        assert job.step(1, faults=0) == len(job.readers)
        baseline = job.measure_idle()

        for version in range(2, 2 + STEPS):
            job.step(version, faults=job.random.choice([1, 1, 2]))
        job.heal()
        for daemon in job.daemons:
            daemon.wait_ready()
        for trainer in job.trainers:
            trainer.try_to("commit")  # Or the next push would be the one to tell of a failure.
        assert job.step(2 + STEPS, faults=0) == len(job.readers)  # BOUNDED
        after = job.measure_idle()

        print(dict(job.counts), "descriptors and threads:", baseline, "then", after)
        for (descriptors, threads), (descriptors_after, threads_after) in zip(
            baseline, after, strict=True
        ):
            # Pools are made on first use, and gRPC's threads come and go.
            assert descriptors_after <= descriptors + 8
            assert threads_after <= threads + 8
        assert job.counts["failed pulls"] > 0
        assert job.counts["installs"] > 2 * len(job.readers)
