"""The kernel: what it is compiled for, and its C++ tests on the double."""

import json
import struct
from pathlib import Path

import pytest

import rdmad
from tests.doubles.hosts import Gpu
from tests.system.helpers import run
from tools.cluster import BIN

FATBIN_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)
COMPRESSED_AS_BEFORE = 0x2000
COMPRESSED_AS_FROM_550 = 0x8000


def images_in(binary):
    """Yields the kind, the architecture, the release, the flags and the start of each."""
    data = binary.read_bytes()
    start = data.index(FATBIN_START)
    at, end = start + 16, start + 16 + struct.unpack_from("<Q", data, start + 8)[0]
    while at < end:
        kind, _, header, payload = struct.unpack_from("<HHIQ", data, at)
        minor, major, architecture, flags = struct.unpack_from("<HHI8xQ", data, at + 24)
        kind = {1: "ptx", 2: "sm"}[kind]
        yield kind, architecture, (major, minor), flags, data[at + header : at + header + 16]
        at += header + payload


@pytest.mark.parametrize(
    "binary", [BIN / "rdmad", Path(rdmad._core.__file__)], ids=["daemon", "python"]
)
def test_a_cuda_12_driver_can_load_what_is_packaged(binary):
    """It takes the nvcc of CUDA 12.8, which ./dev installs."""
    images = list(images_in(binary))
    assert {image[:2] for image in images} == {
        ("ptx", 80),
        *(("sm", n) for n in (80, 90, 100, 120)),
    }
    for kind, architecture, release, flags, start in images:
        assert not flags & COMPRESSED_AS_FROM_550
        if kind == "ptx":
            assert release < (9, 0)
        elif architecture < 100:  # Later GPUs need a later driver anyway.
            assert not flags & COMPRESSED_AS_BEFORE
            assert (start[:4], start[8]) == (b"\x7fELF", 7)  # CUDA 13 writes ELF ABI 8.


@pytest.mark.parametrize("suite", ["KernelTest", "DeltaKernelTest", "Fp8KernelTest", "StreamTest"])
def test_on_the_double(lab, tmp_path, suite):
    flags = [f"--gtest_filter={suite}.*", f"--gtest_output=json:{tmp_path}/suite.json"]
    host = lab.host([], gpus=[Gpu()])
    status, output, errors = run("gpu_test", *flags, **host.variables)
    assert status == 0, output + errors
    (ran,) = json.loads((tmp_path / "suite.json").read_text())["testsuites"]
    assert (
        [test["result"] for test in ran["testsuite"]].count("COMPLETED")
        == ran["tests"]
        >= (3 if "Delta" in suite else 5)
    )
