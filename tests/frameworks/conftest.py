import contextlib

import pytest

import rdmad
from tests.bench.peers.isolation import has_only_loopback
from tests.frameworks import skips
from tests.frameworks.checkpoints import Checkpoints
from tests.frameworks.sglang_on_cpu.lab import Lab
from tests.frameworks.vllm_ranks import Vllm, WorkerPool
from tests.frameworks.vllm_server import Server


def pytest_configure(config):
    config.addinivalue_line("markers", "short: is also in the short form, which CI runs")
    # The frameworks look for their cloud and call home, some of them as they are imported.
    if not has_only_loopback():
        raise pytest.UsageError("these tests must have no network; use ./dev test --frameworks")


def _fail_unless_listed(report):
    if report.skipped:
        reason = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
        if not skips.is_listed(reason):
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "failed", f"not listed in skips.py: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unless_listed((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_unless_listed((yield))


@pytest.fixture
def client(daemon):
    with rdmad.connect(daemon.socket) as connected:
        yield connected


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def vllm_pool(tmp_path_factory):
    with WorkerPool(tmp_path_factory) as pool:
        yield pool


@pytest.fixture
def vllm(vllm_pool, checkpoints, daemon):
    return Vllm(vllm_pool, checkpoints, daemon)


@pytest.fixture
def vllm_serve(cluster, checkpoints):
    """Runs `vllm serve` beside a daemon, with flags."""
    started = []

    def serve(daemon, *flags, model="qwen3", step=0, wait=True):
        folder = checkpoints(model, step)
        started.append(Server(daemon, cluster.reserve_port(), folder, flags))
        if wait:
            started[-1].wait_ready()
        return started[-1]

    yield serve
    for server in started:
        server.kill()
        print(f"---- vLLM\n{server.log()}")


@pytest.fixture
def sglang(pair, checkpoints, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Lab(stack, pair, checkpoints, tmp_path)
