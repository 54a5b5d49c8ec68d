"""What an operator can tell from the logs afterwards."""

import re

from tests.system.helpers import eventually, fails, pulled
from tests.system.stores import push

POLICY = "model 'policy' in namespace 'night'"


def has_line(daemon, pattern):
    """Some line has a date, a level and that message."""
    line = re.compile(rf"^\W?\d{{4}}-\d\d-\d\d.*\[\w+\] {pattern}$", re.MULTILINE)
    return eventually(lambda: line.search(daemon.log.read_text()), 10)


def test_a_night(cluster, persist, puppet):
    host, node = cluster.node("host", *persist), cluster.node("node", *persist)
    has_line(host, rf"node 'node' has joined, at {node.address}")

    first = puppet(node, RDMAD_NAMESPACE="night", RDMAD_RUN="a")
    pid = f"pid {first.process.pid}"
    for version in (1, 2, 3):
        first.publish(version)
    has_line(node, rf"{pid}, of uid \d+, has started run 'a' of {POLICY}")
    has_line(
        node,
        rf"committed version 2 of {POLICY} \(run 'a'\): \d+ tensors, [\d.]+ MiB, 1 rank, "
        rf"[\d.]+ m?s after {pid} began to push it",
    )
    has_line(node, rf"stored version 2 of {POLICY} \(run 'a'\), in [\d.]+ m?s")
    has_line(node, r"deleted '.*/night/policy/version-1-\w+' from the store")

    second = puppet(host, RDMAD_NAMESPACE="night", RDMAD_RUN="b")
    second.publish(1)
    has_line(
        host, rf"pid \d+ has fenced the trainer of run 'a' of {POLICY}: {pid} on node 'node'.*"
    )
    with fails("fenced"):
        first.publish(4)
    has_line(node, rf"refused the push of {POLICY} by {pid}: run 'a' is fenced.*")
    second.kill()
    has_line(
        host, rf"rank 0 of the trainer of {POLICY} has died \(pid \d+\), at version 1 of run 'b'"
    )

    reader = puppet(host, RDMAD_NAMESPACE="night")
    with fails("timed out"):
        reader.pull(9, timeout=1)
    has_line(host, rf"pid {reader.process.pid} could not pull version 9 of {POLICY}: timed out.*")
    with fails("nothing has been pushed"):
        pulled(host, "--timeout=0.1", name="polcy")
    has_line(host, "a client could not get the newest version of model 'polcy' in .*: timed out.*")

    push(host, 2, "--namespace=night", "--run=b")
    node.ctl("rm", "policy", "--namespace=night", "--version=1")
    has_line(node, f"removed version 1 of {POLICY}, as a client asked")
    node.kill()
    has_line(host, "node 'node' has left: .*")
    host.restart()
    has_line(host, rf"restored version 2 of {POLICY} \(run 'b'\) from the store")
    host.ctl("rm", "policy", "--namespace=night")
    has_line(host, rf"removed {POLICY}, as a client asked, with its versions \[2\]")
