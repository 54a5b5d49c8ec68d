"""Packs a build into one file that checks a GPU machine which has only a driver and PyTorch."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipapp
from pathlib import Path

from tools.cluster import ROOT

MOST_BYTES = 60 * 2**20
PROGRAMS = ("rdmad", "rdmactl", "gpu_test", "gpu_bench")

# The C and C++ run-time libraries must be the ones that the machine's Python and driver use.
LEFT_TO_THE_MACHINE = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so.*")


def libraries_of(binary: Path) -> set[Path]:
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
    found = map(Path, re.findall(r"=> (/\S+)", listing))
    return {library for library in found if not LEFT_TO_THE_MACHINE.fullmatch(library.name)}


def copy_binary(source: Path, target: Path, libraries: str) -> None:
    """Strips it, and has it look for libraries at that path from its own."""
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "-o", target, source], check=True)
    subprocess.run(["patchelf", "--set-rpath", f"$ORIGIN/{libraries}", target], check=True)


def assemble(build: Path, folder: Path) -> None:
    made = shutil.ignore_patterns("__pycache__", "bin", "*.so")
    shutil.copytree(ROOT / "tests/gpu/bundle", folder, ignore=made, dirs_exist_ok=True)
    shutil.copytree(ROOT / "client/python/rdmad", folder / "rdmad", ignore=made)
    for helper in ("tools/cluster.py", "tests/bench/targets.py", "tests/python/fp8_reference.py"):
        shutil.copy(ROOT / helper, folder)

    programs = [build / "bin" / name for name in PROGRAMS]
    (extension,) = build.glob("client/python/_core.*.so")
    for program in programs:
        copy_binary(program, folder / "rdmad/bin" / program.name, "../../lib")
    copy_binary(extension, folder / "rdmad" / extension.name, "../lib")
    for library in set().union(*map(libraries_of, [*programs, extension])):
        copy_binary(library, folder / "lib" / library.name, ".")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("bundle", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        assemble(arguments.build, Path(folder))
        zipapp.create_archive(folder, arguments.bundle, compressed=True)
    size = arguments.bundle.stat().st_size
    print(f"{arguments.bundle} has {size / 2**20:.0f} MiB. Copy it to the GPU machine, and run:")
    print(f"  python3 {arguments.bundle.name}")
    return int(size > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
