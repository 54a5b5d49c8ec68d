"""The bundle, outside the checkout. With no GPU this shows only that it is whole."""

import subprocess
import sys

import pytest

from tests.doubles.hosts import Gpu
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


def test_its_torch_checks_rehearse_on_the_cpu(bundle):
    status, output = run_bundle(bundle, "torch", RDMAD_TEST_DEVICE="cpu")
    assert (status, output.count("OK (skipped=4)")) == (0, 2), output
