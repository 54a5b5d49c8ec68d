"""The bundle, outside the checkout. With no GPU this shows only that it is whole."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.doubles.hosts import Gpu
from tests.hardware.lab import one_roce
from tools.cluster import BIN, ROOT, clean_environment


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "check.pyz"
    command = [sys.executable, "-m", "tools.gpu_bundle", BIN.parent, path]
    subprocess.run(command, cwd=ROOT, check=True)
    return path


def run_bundle(bundle, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, bundle, *arguments],
        cwd=bundle.parent,
        env=clean_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return done.returncode, done.stdout


def test_it_passes_on_the_double_with_its_own_libraries(lab, bundle, tmp_path):
    host = lab.host([], gpus=[Gpu()])
    status, output = run_bundle(bundle, "doctor", "kernels", "--into", tmp_path, **host.variables)
    assert (status, output.splitlines()[-2:]) == (0, ["doctor: passed", "kernels: passed"]), output
    listing = subprocess.check_output(["ldd", tmp_path / "rdmad/bin/rdmad"], text=True)
    assert all(str(tmp_path) in line for line in listing.splitlines() if "grpc" in line)


def test_it_fails_where_there_is_no_gpu(lab, bundle):
    status, output = run_bundle(bundle, "doctor", "kernels", **lab.host([]).variables)
    assert (status, output.splitlines()[-2:]) == (1, ["doctor: FAILED", "kernels: FAILED"])


@pytest.mark.long
def test_its_torch_checks_rehearse_on_the_cpu(bundle):
    status, output = run_bundle(bundle, "torch", RDMAD_TEST_DEVICE="cpu")
    assert (status, output.count("OK (skipped=5)")) == (0, 2), output


def test_its_serving_checks_rehearse_on_the_cpu(bundle):
    status, output = run_bundle(bundle, "serving", RDMAD_TEST_DEVICE="cpu")
    assert (status, output.count("OK (skipped=3)")) == (0, 1), output


def missed(output):
    """The starts of the targets that were missed."""
    return {
        " ".join(line.split()[:3]).rstrip(":,")
        for line in output.splitlines()
        if "[MISSED]" in line
    }


TIMED = {"the transfer beside", "an install from", "CUDA tensors through"}


@pytest.mark.parametrize(
    ("nics", "faults", "expected"),
    [
        (one_roce(1), {}, set()),
        ([], {}, set()),
        (one_roce(1), {"taken_bytes": 110 * 2**20}, {"steps on the", "the rung: GPUDirect"}),
        (one_roce(1), {"behind_acs": True}, {"the rung: host"}),
        (one_roce(1), {"pins": False}, {"a reader's read-only"}),
    ],
    ids=["sound", "no_nic", "through_the_host", "no_gpudirect", "unpinned"],
)
def test_its_sync_rehearses_on_the_double(lab, bundle, nics, faults, expected):
    host = lab.host(nics, gpus=[Gpu(memory_bytes=160 * 2**20, **faults)])
    _, output = run_bundle(bundle, "sync", RDMAD_TEST_DEVICE="double", **host.variables)
    assert missed(output) - TIMED == expected, output
    assert re.search(r"stall .* pause .*extra GPU memory.*window", output, re.DOTALL), output


@pytest.fixture
def sync_check(monkeypatch):
    for folder in ("tests/gpu/bundle", "tests/bench", "tools"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return runpy.run_path(ROOT / "tests/gpu/bundle/sync_check.py")


def test_its_busy_process_ends_cleanly(sync_check):
    busy = sync_check["helper"]("", "-c", sync_check["BUSY"], "cpu", 64)
    with busy as process, pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.2)
    assert process.returncode == 0


def test_a_busy_process_that_dies_fails_its_sync(sync_check):
    dying = sync_check["helper"]("", "-c", "print(); raise SystemExit(3)")
    with pytest.raises(AssertionError, match="ended with 3"), dying:
        pass


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"read": 1.0}, {"CUDA tensors through"}),
        ({"busy": {"transfer": 2.0}}, {"the transfer beside"}),
        ({"pinned": {"pause": 0.4}}, {"an install from"}),
        ({"left_bytes": 5e8}, {"GPU memory left"}),
        ({"bar1_bytes": 64e9}, {"BAR1 taken, against"}),
    ],
    ids=[
        "sound",
        "pageable",
        "a_wait_for_each_piece",
        "by_the_cpu",
        "a_context_stays",
        "four_ports",
    ],
)
def test_its_sync_fails_on_the_figures_that_a_fault_would_give(
    sync_check, capsys, change, expected
):
    step = dict.fromkeys(("bytes", "pushed_on_gpu", "staged_on_gpu"), 8e9)
    step |= {"stall": 0.01, "transfer": 0.2, "pause": 0.17, "equal": True}
    step |= {"host_staging": "", "transports": ["verbs"]}
    figures = {"rungs": [{"dma-buf"}] * 2, "daemons": 2, "extra_bytes": 17e9, "bar1_bytes": 17e9}
    figures |= {"left_bytes": 0, "memcpy": 0.16, "read": 0.18} | change
    figures |= {
        kind: [step | change.get(kind, {})] for kind in ("warm_up", "idle", "busy", "pinned")
    }
    assert sync_check["judge"](figures) == bool(expected)
    assert missed(capsys.readouterr().out) == expected
