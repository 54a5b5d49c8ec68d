"""Real daemons on modelled hosts."""

import functools
import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path

from tests.doubles.hosts import Host, efa, roce
from tests.system.helpers import run
from tools import weights


@functools.cache
def big_model():
    """About 50 MB: enough pieces for every one of eight rails."""
    return weights.random_transformer(layers=4, hidden=768)


def shifted(model, step):
    table = bytes((byte + step) % 256 for byte in range(256))
    return {name: replace(t, data=t.data.translate(table)) for name, t in model.items()}


def codes(subject):
    return {finding["code"] for finding in subject["findings"]}


def finding(subject, code):
    return next(finding for finding in subject["findings"] if finding["code"] == code)


def by_name(report):
    return {device["name"]: device for device in report["devices"]}


def rails(route):
    return {(rail["port"], rail["peer_port"]) for rail in route["rails"]}


def twins(*devices):
    return {(f"{device}:1", f"{device}:1") for device in devices}


def one_roce(node, /, **fields):
    return [roce("mlx5_0", f"10.0.0.{node}", **fields)]


def isolated_rails(node, count):
    return [roce(f"mlx5_{i}", f"10.{i}.0.{node}") for i in range(count)]


def ten_ports(node):
    """Field case 4: eight isolated rails, a slow management port, and one that is down."""
    nics = isolated_rails(node, 10)
    nics[3] = roce("mlx5_3", f"192.168.0.{node}", gbps=100, mtu=1024)
    nics[4] = roce("mlx5_4", f"192.168.1.{node}", gbps=100, up=False)
    return nics


def p4d(_node, **fields):
    fields = {"wiring": "p4d in one group", "native_write": False, "device_id": 0xEFA0} | fields
    return [efa(f"rdmap{bus}s27", **fields) for bus in (16, 32)]


def p5(_node, **fields):
    return [efa(f"rdmap{bus}s0", **fields) for bus in (79, 80, 81, 82)]


@dataclass
class Sync:
    report: dict  # Of the pull.
    route: dict  # As `peers` then gave it.

    @property
    def transports(self):
        return set(self.report["bytes_by_transport"])


class Lab:
    def __init__(self, cluster):
        self.cluster = cluster
        self.hosts = []
        self._versions = itertools.count(1)
        self._shifts = itertools.count(1)

    def host(self, nics, **facts):
        self.hosts.append(Host(self.cluster.folder, str(len(self.hosts)), nics, **facts))
        return self.hosts[-1]

    def node(self, name, nics, *flags, variables=None, **facts):
        host = self.host(nics, **facts)
        daemon = self.cluster.node(name, *flags, **host.variables, **(variables or {}))
        daemon.host = host
        return daemon

    def pair(self, nics, *flags, **options):
        """Returns a trainer's node and a reader's. `nics(n)` gives those of the n-th."""
        names = {"trainer": 1, "reader": 2}
        return [self.node(name, nics(n), *flags, **options) for name, n in names.items()]

    def push(self, trainer, model):
        path = self.cluster.folder / "model.safetensors"
        trainer.ctl("push", "policy", weights.save(path, model), "--version", next(self._versions))

    def start_pull(self, reader):
        """One of two ranks, with some tensors cut by column, which the holder must pack."""
        out = self.cluster.folder / "out"
        return reader.start_ctl("pull", "policy", out, "--shard=1/2", "--split=*down_proj*=1")

    def finish_pull(self, reader, pull, model):
        output, errors = pull.communicate()
        assert pull.returncode == 0, errors
        report = json.loads(output)
        assert weights.load(Path(report["file"])) == {
            name: tensor.chunk(int("down_proj" in name), 1, 2) for name, tensor in model.items()
        }
        return Sync(report, reader.ctl("peers")["peers"][0])

    def sync(self, trainer, reader, model=None):
        """Moves a new version, and checks that every byte arrived."""
        model = model or weights.random_transformer(layers=1, hidden=256)
        model = shifted(model, next(self._shifts))  # What is unchanged would not move.
        self.push(trainer, model)
        return self.finish_pull(reader, self.start_pull(reader), model)

    def doctor(self, host, *flags, **variables):
        """Runs it with no daemon. Returns its exit status and its report."""
        nobody = self.cluster.folder / "nobody.sock"
        arguments = ["doctor", "--json", "--socket", nobody, *flags]
        status, output, _ = run("rdmactl", *arguments, **host.variables, **variables)
        return status, json.loads(output)
