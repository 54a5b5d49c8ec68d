"""The kernel: what it is compiled for, and its C++ tests on the double."""

import json
import struct

import pytest

from tests.doubles.hosts import Gpu
from tests.system.helpers import run
from tools.cluster import BIN


def test_it_is_compiled_for_every_target_and_as_ptx():
    image = (BIN.parent / "kernels" / "kRdmadKernelImage.fatbin").read_bytes()
    targets, at = set(), 16
    while at < len(image):
        kind, _, header, payload = struct.unpack_from("<HHIQ", image, at)
        targets.add(({1: "ptx", 2: "sm"}[kind], *struct.unpack_from("<I", image, at + 28)))
        at += header + payload
    assert targets == {("ptx", 80), ("sm", 80), ("sm", 90), ("sm", 100)}


@pytest.mark.parametrize("suite", ["KernelTest", "Fp8KernelTest", "StreamTest"])
def test_on_the_double(lab, tmp_path, suite):
    flags = [f"--gtest_filter={suite}.*", f"--gtest_output=json:{tmp_path}/suite.json"]
    host = lab.host([], gpus=[Gpu()])
    status, output, errors = run("gpu_test", *flags, **host.variables)
    assert status == 0, output + errors
    (ran,) = json.loads((tmp_path / "suite.json").read_text())["testsuites"]
    assert [test["result"] for test in ran["testsuite"]].count("COMPLETED") == ran["tests"] >= 5
