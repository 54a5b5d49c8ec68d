import contextlib
import http.client
import os
import re
import shutil
import subprocess

import pytest

from tests.needs import missing
from tools.cluster import BIN, ROOT

DEPLOY = ROOT / "deploy"

# CI must have nvcc, so there such a test runs and fails.
NEEDS_CUDA = pytest.mark.skipif(
    not (BIN / "gpu_test").exists() and not os.environ.get("CI"), reason="this build had no nvcc"
)


def tool(name, cached):
    """Returns a function that runs that program, and gives what it printed."""
    program = shutil.which(ROOT / ".cache" / cached) or shutil.which(name)
    if program is None:
        missing(f"there is no {name}")

    def run(*arguments, **options):
        done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def get(address, path, method="GET"):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as server:
        server.request(method, path)
        response = server.getresponse()
        return response.status, response.read().decode()


def watched(cluster, name, *flags, **variables):
    """A node that serves its metrics."""
    address = f"127.0.0.1:{cluster.reserve_port()}"
    daemon = cluster.node(name, "--metrics", address, *flags, **variables)
    daemon.metrics = address
    return daemon


def series(daemon, name, **labels):
    """The values of those that have these labels."""
    code, page = get(daemon.metrics, "/metrics")
    assert code == 200, page
    return [
        float(value)
        for found, value in re.findall(rf"^rdmad_{name}(\{{.*\}})? (\S+)$", page, re.MULTILINE)
        if all(f'{key}="{text}"' in found for key, text in labels.items())
    ]


def total(daemon, name, **labels):
    values = series(daemon, name, **labels)
    assert values, f"there is no {name} with {labels}"
    return sum(values)
