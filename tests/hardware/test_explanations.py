"""A route's explanation is one plain sentence, wherever it is shown."""

import pytest

from tests.hardware.lab import isolated_rails, one_roce
from tests.system.helpers import run

ACCEPT = " To accept that, start rdmad with --transports tcp."


@pytest.mark.parametrize(
    ("trainers", "readers", "sentence"),
    [
        (
            isolated_rails(1, 2),
            isolated_rails(2, 2),
            "Using RDMA (2 rails, MTU 4096, 2 queue pairs).",
        ),
        (one_roce(1), [], "Using TCP (4 streams): this node has no RDMA device." + ACCEPT),
        ([], one_roce(2), "Using TCP (4 streams): node 'trainer' has no RDMA device." + ACCEPT),
        (
            one_roce(1, up=False),
            one_roce(2),
            "Using TCP (4 streams): the RDMA port of node 'trainer' is down [port-down]. "
            "`rdmactl doctor --peer trainer` shows the fix.",
        ),
    ],
    ids=["first-choice", "none-here", "none-there", "a-fault"],
)
def test_reports_peers_doctor_and_the_log_agree(lab, trainers, readers, sentence):  # LOUD
    trainer, reader = lab.node("trainer", trainers), lab.node("reader", readers)
    sync = lab.sync(trainer, reader)
    assert sync.report["routes"][0]["reason"] == sync.route["reason"] == sentence
    assert f"route from node 'trainer': {sentence}" in reader.log.read_text()
    text = run("rdmactl", "doctor", "--peer=trainer", "--socket", reader.socket)[1]
    assert text.endswith(f"\n  {sentence}\n")
    for finding in sync.route["findings"]:
        assert f"Fix: {finding['fix']}" in text
