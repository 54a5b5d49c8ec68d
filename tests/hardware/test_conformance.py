"""The conformance suite on the doubles, which keeps them honest, and on both real libfabrics."""

import json
import os

import pytest

from tests.doubles.hosts import LIBFABRICS, infiniband, iwarp
from tests.hardware.lab import by_name, codes, one_roce, p4d
from tests.needs import missing
from tests.system.helpers import eventually, pulled, run


def run_suite(folder, kind, **variables):
    """Returns each test's record."""
    flags = [f"--gtest_filter=*/{kind}", f"--gtest_output=json:{folder}/suite.json"]
    status, output, errors = run(
        "transports_test", *flags, RDMAD_TEST_REQUIRE_DEVICE="1", **variables
    )
    assert status == 0, output + errors
    (suite,) = json.loads((folder / "suite.json").read_text())["testsuites"]
    assert suite["tests"] > 5
    assert {test["result"] for test in suite["testsuite"]} == {"COMPLETED"}
    return suite["testsuite"]


@pytest.mark.parametrize(
    ("kind", "nics"),
    [
        ("verbs", one_roce(1)),
        ("verbs", [infiniband("mlx5_0", max_mr_size=2**20, max_message=50_000)]),
        ("verbs", [iwarp("erdma_0", "10.0.0.1")]),
        ("rdma_cm", one_roce(1)),
    ],
    ids=[
        "roce",
        "infiniband_with_small_limits",
        "iwarp",
        "rdma_cm",
    ],
)
def test_on_a_double(lab, tmp_path, kind, nics):
    host = lab.host(nics)
    run_suite(tmp_path, kind, **host.variables)
    assert host.bytes_read()


@pytest.mark.parametrize("release", [1, 2])
def test_on_the_real_efa_provider(lab, tmp_path, release):
    host = lab.host(p4d(1), libfabric=release)
    run_suite(tmp_path, "efa", **host.variables)
    assert sum(host.bytes_read().values()) > 10 * 2**20


@pytest.fixture(params=["1", "2"])
def libfabric(request):
    """How its name starts, and the variables that select it."""
    if request.param == "1":
        return "libfabric 1.", {}
    if not LIBFABRICS[2].exists():
        missing("there is no libfabric 2; ./dev test installs it")
    return "libfabric 2.", {"LD_LIBRARY_PATH": str(LIBFABRICS[2].parent)}


@pytest.mark.parametrize("mode", ["offsets", "addresses"])
def test_on_real_libfabric(tmp_path, libfabric, mode):
    release, variables = libfabric
    tests = run_suite(tmp_path, f"libfabric_{mode}", **variables)
    assert all(test["library"].startswith(release) for test in tests)


@pytest.mark.parametrize(
    ("order", "chosen"), [([], "tcp"), (["--transports=libfabric,tcp"], "libfabric")]
)
def test_a_software_provider_outranks_tcp_only_when_told_to(
    cluster, model, model_file, libfabric, order, chosen
):
    release, variables = libfabric
    flags = ["--libfabric-provider=tcp", "--devices=tcp/lo", *order]
    trainer, reader = (cluster.node(name, *flags, **variables) for name in ("trainer", "reader"))
    port = by_name(reader.ctl("devices"))["tcp/lo"]
    assert (port["usable"], port["rdma"], codes(port)) == (True, False, {"software-device"})
    assert port["detail"].startswith(release)
    for _ in range(2):
        trainer.ctl("push", "policy", model_file)
        assert pulled(reader) == model
        assert reader.ctl("peers")["peers"][0]["transport"] == chosen
        reader.restart()  # The holder outlives a reader that is killed (ALONE).


def test_a_provider_that_is_slow_to_start_is_used_once_it_has(cluster, model, model_file, tmp_path):
    plug_in = tmp_path / "providers" / "libslow-fi.so"
    plug_in.parent.mkdir()
    os.mkfifo(plug_in)  # Loading it waits for a writer.
    flags = ["--libfabric-provider=tcp", "--devices=tcp/lo", "--transports=libfabric,tcp"]
    trainer = cluster.node("trainer", *flags)
    reader = cluster.node("reader", *flags, FI_PROVIDER_PATH=str(plug_in.parent))
    assert codes(by_name(reader.ctl("devices"))["libfabric"]) == {"libfabric-slow"}
    trainer.ctl("push", "policy", model_file)
    assert pulled(reader) == model
    assert reader.ctl("peers")["peers"][0]["transport"] == "tcp"

    with plug_in.open("wb"):
        plug_in.unlink()
    eventually(lambda: reader.ctl("peers")["peers"][0]["transport"] == "libfabric", seconds=60)
    assert "libfabric" not in by_name(reader.ctl("devices"))
    trainer.ctl("push", "policy", model_file)
    assert pulled(reader) == model
