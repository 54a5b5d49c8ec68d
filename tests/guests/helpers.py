import json

from tools import weights


def push(guest):
    guest.run(
        "rdmactl push policy model.safetensors --shard 0/2 & first=$!\n"
        "rdmactl push policy model.safetensors --shard 1/2; wait $first"
    )


def fetch(guest, report):
    """Returns the tensors that a pull wrote. The share cannot be mapped, hence the copy."""
    guest.run(f"cat {report['file']} >pulled.safetensors")
    return weights.load(guest.shared / "pulled.safetensors")


def pull(guest, flags=""):
    report = guest.ctl(f"pull policy /run/pulled {flags}")
    return report, fetch(guest, report)


def route(reader):
    return reader.ctl("peers")["peers"][0]


def run_conformance_suite(guest, kind, variables=""):
    guest.run(
        f"RDMAD_TEST_REQUIRE_DEVICE=1 {variables} transports_test --gtest_filter='*/{kind}' "
        "--gtest_output=json:conformance.json"
    )
    (suite,) = json.loads((guest.shared / "conformance.json").read_text())["testsuites"]
    assert suite["tests"] > 5
    assert {test["result"] for test in suite["testsuite"]} == {"COMPLETED"}
