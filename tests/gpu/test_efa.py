"""What libfabric's own start of CUDA may cost."""

import re

import pytest

from tests.gpu.helpers import gpu_node, rungs
from tests.hardware.lab import by_name, finding, p5
from tools.cluster import ROOT


@pytest.mark.parametrize("release", [1, 2])
def test_the_child_trial_takes_no_gpu_memory(lab, release):
    node = gpu_node(lab, "node", nics=p5(1)[:1], libfabric=release)
    assert by_name(node.ctl("devices"))["rdmap79s0:1"]["usable"]
    assert {int(process) for _, _, process in node.host.log("context")} == {node.process.pid}


def test_nor_does_a_daemon_that_is_told_to_take_none(lab):
    node = gpu_node(lab, "node", "--gpu-memory=0", nics=p5(1)[:1])
    assert by_name(node.ctl("devices"))["rdmap79s0:1"]["usable"]
    assert node.host.log("context") == []


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"without": ["libcudart.so"]}, "needs libcudart.so"),
        ({"variables": {"FI_HMEM": "system"}}, "FI_HMEM is 'system'"),
        ({"libfabric_cuda": False}, "built without CUDA, or CUDA was not ready"),
    ],
    ids=["libcudart", "variable", "build"],
)
def test_a_lack_of_gpudirect_names_its_cause(lab, facts, cause):  # LOUD
    (path,) = rungs(gpu_node(lab, "node", nics=p5(1)[:1], **facts)).values()
    assert cause in finding(path, "gpudirect-unavailable")["message"]


def test_the_unit_starts_after_the_fabric_manager():
    unit = (ROOT / "deploy/systemd/rdmad.service").read_text()
    assert "nvidia-fabricmanager.service" in " ".join(re.findall(r"(?m)^After=(.*)", unit)).split()
