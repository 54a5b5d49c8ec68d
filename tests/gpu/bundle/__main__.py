"""Checks that rdmad works on this machine's first GPU, and how fast."""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PARTS = ("doctor", "kernels", "sanitizer", "torch", "serving", "sync", "bench")


def unpack(folder):
    with zipfile.ZipFile(sys.argv[0]) as bundle:
        bundle.extractall(folder)
    for program in (folder / "rdmad/bin").iterdir():
        program.chmod(0o755)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--into", type=Path, metavar="DIR", help="unpack there, and keep the files")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part named {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory(prefix="rdmad-gpu-check-") as scratch:
        folder = (arguments.into or Path(scratch)).resolve()
        unpack(folder)
        command = [sys.executable, folder / "parts.py", *(arguments.parts or PARTS)]
        variables = os.environ | {"RDMAD_TEST_BIN": str(folder / "rdmad/bin")}
        return subprocess.run(command, env=variables, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
