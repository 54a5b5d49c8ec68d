import re
import subprocess
import sys

import pytest

from tools.cluster import ROOT


@pytest.mark.timeout(900)
def test_the_rl_loop_serves_the_trainers_weights_after_every_step():
    example = [sys.executable, ROOT / "client" / "examples" / "rl_loop.py", "--steps=2"]
    output = subprocess.check_output(
        [*example, "--learning-rate=1e-6", "--delta=always"], encoding="utf-8"
    )
    line = r"step +(\d) +reward \S+ +trainer stall .* inference pause .* weights equal \((\w+)\)"
    steps, digests = zip(*re.findall(line, output), strict=True)
    assert steps == ("0", "1", "2")
    assert len(set(digests)) == 3  # Training did change them.
    first, *later = map(float, re.findall(r"sent +(\S+)%", output))
    assert first == 100
    assert all(0 < share < 50 for share in later)
