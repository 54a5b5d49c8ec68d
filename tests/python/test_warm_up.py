"""A loop's third step finds its memory ready, in the daemon and in each client."""

import re
import resource
from pathlib import Path

import numpy as np

import rdmad
from tests.system.helpers import eventually

SIZE = 64 * 2**20


def mapped_bytes():
    """What this process has in its page tables, of segments."""
    smaps = Path("/proc/self/smaps").read_text()
    return 1024 * sum(map(int, re.findall(r"rdmad-segment.*?\nRss:\s+(\d+)", smaps, re.DOTALL)))


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def test_the_third_step_takes_no_page_faults_in_its_segment(daemon):
    weights, served = np.ones(SIZE, np.uint8), np.ones(SIZE, np.uint8)
    mapped_before = mapped_bytes()
    with rdmad.connect(daemon.socket) as trainer, rdmad.connect(daemon.socket) as reader:

        def count_faults_of_step(version):
            weights.fill(version)
            before = page_faults()
            trainer.push("m", {"w": weights}, version=version)
            reader.pull("m", {"w": served}, version=version)
            faults = page_faults() - before
            assert served.min() == served.max() == version
            return faults

        count_faults_of_step(1)
        count_faults_of_step(2)
        eventually(lambda: mapped_bytes() - mapped_before >= 2 * 3 * SIZE)
        # A reader alone would take one for each 64 KiB.
        assert count_faults_of_step(3) < SIZE // 2**16 // 2
        assert daemon.ctl("status")["memory"]["segments"] == 3
