import re
import subprocess
import sys

import pytest

from tools.cluster import ROOT, clean_environment

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def daemons(cluster):
    return [cluster.node(name, "--transports=tcp", "--delta=always") for name in ("a", "b")]


def run_example(daemons, *flags):
    """Returns its steps, the digest of the weights that each served, and its whole output."""
    example = [sys.executable, ROOT / "client" / "examples" / "rl_loop.py", "--steps=2"]
    sockets = ["--sockets", *(daemon.socket for daemon in daemons)]
    output = subprocess.check_output(
        [*example, *sockets, *flags], encoding="utf-8", env=clean_environment()
    )
    line = r"step +(\d) +reward \S+ +trainer stall .* inference pause .* weights equal \((\w+)\)"
    steps, digests = zip(*re.findall(line, output), strict=True)
    return list(map(int, steps)), digests, output


def test_the_rl_loop_serves_the_trainers_weights_after_every_step(daemons):  # CURRENT
    steps, served, output = run_example(daemons, "--learning-rate=1e-6")
    assert steps == [0, 1, 2]
    assert len(set(served)) == 3  # Training did change them.
    whole, *later = map(float, re.findall(r"sent +(\S+)%", output))
    assert whole == 100
    assert all(0 < share < 50 for share in later)


@pytest.mark.long
def test_a_second_job_serves_the_live_trainers_weights_through_a_kill(daemons):  # CURRENT
    _, first, _ = run_example(daemons, "--learning-rate=1e-6")
    steps, second, _ = run_example(daemons, "--kill-at=2")
    assert steps == [0, 1, 2, 1, 2]
    assert second[0] == first[0]
    assert second[3] == second[1]
    assert len({first[2], second[2], second[4]}) == 3  # So each life's step 2 was its own.
    assert {entry["run"] for entry in daemons[1].ctl("ls")["versions"]} == {"@3"}
