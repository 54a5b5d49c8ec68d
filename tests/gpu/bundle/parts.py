"""Runs the named parts of the check. Each returns whether it passed, or why it could not run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from cluster import BIN

HERE = Path(__file__).parent


def succeeds(*command, **variables):
    variables = os.environ | {"RDMAD_TEST_REQUIRE_DEVICE": "1"} | variables
    return subprocess.run(command, env=variables, check=False).returncode == 0


def doctor():
    command = [BIN / "rdmactl", "doctor", "--socket", HERE / "nobody.sock"]
    succeeds(*command)
    report = subprocess.run([*command, "--json"], capture_output=True, check=False).stdout
    gpus = json.loads(report).get("cuda", {}).get("gpus")
    return bool(gpus) and all(gpu["usable"] for gpu in gpus)


def kernels():
    return succeeds(BIN / "gpu_test")


def sanitizer():
    program = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if program is None:
        return "there is no compute-sanitizer"
    tests = [BIN / "gpu_test", "--gtest_filter=*KernelTest.*", "--gtest_brief=1"]
    tools = ("memcheck", "racecheck", "synccheck")
    verdicts = [
        succeeds(program, "--tool", tool, "--error-exitcode", "1", *tests) for tool in tools
    ]
    return all(verdicts)


def torch():
    command = [sys.executable, HERE / "torch_checks.py", "-v"]
    allocators = ("expandable_segments:False", "expandable_segments:True")
    verdicts = [succeeds(*command, PYTORCH_CUDA_ALLOC_CONF=setting) for setting in allocators]
    return all(verdicts)


def serving():
    return succeeds(sys.executable, HERE / "serving_checks.py", "-v")


def sync():
    return succeeds(sys.executable, HERE / "sync_check.py")


def bench():
    return succeeds(sys.executable, HERE / "benchmark.py")


def main(names):
    everything = doctor, kernels, sanitizer, torch, serving, sync, bench
    parts = {part.__name__: part for part in everything}
    verdicts = {}
    for name in names:
        print(f"\n==== {name}", flush=True)
        verdicts[name] = parts[name]()
    print()
    for name, verdict in verdicts.items():
        print(
            f"{name}: " + {True: "passed", False: "FAILED"}.get(verdict, f"skipped, as {verdict}")
        )
    return int(False in verdicts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
