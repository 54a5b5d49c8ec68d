"""What a verbs connection costs the daemon."""

import contextlib
from pathlib import Path

import pytest

from tests.hardware.lab import one_roce


def event_descriptors(node):
    """The doubles' channels, for completions and for rdma_cm, are eventfds."""
    count = 0
    for link in Path(f"/proc/{node.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += link.readlink().name == "anon_inode:[eventfd]"
    return count


@pytest.mark.parametrize("connector", [[], ["--rdma-cm"]], ids=["direct", "rdma_cm"])
def test_queue_pairs_take_no_descriptor_and_a_holders_no_completion_queue(lab, connector):
    nodes = trainer, reader = lab.pair(one_roce, "--queue-pairs=8", *connector)

    def costs(node):
        queues = (len(node.host.log(word)) for word in ("create_qp", "create_cq"))
        return *queues, event_descriptors(node)

    for node in nodes:
        node.ctl("devices")  # It answers once the self-test is over.
    before = [costs(node) for node in nodes]
    assert lab.sync(trainer, reader).transports == {"verbs"}
    growth = [
        [now - then for now, then in zip(costs(node), start, strict=True)]
        for node, start in zip(nodes, before, strict=True)
    ]
    assert growth == [[8, 0, 0], [8, 8, 0]]
