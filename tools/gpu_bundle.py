"""Packs a build into one file that checks a GPU machine which has only a driver and PyTorch."""

import argparse
import shutil
import sys
import sysconfig
import tempfile
import zipapp
from pathlib import Path

from tools import elf
from tools.cluster import ROOT

MOST_BYTES = 60 * 2**20
PROGRAMS = ("rdmad", "rdmactl", "gpu_test", "gpu_bench")


def copy_binary(source: Path, target: Path, libraries: str) -> None:
    """Strips it, and has it look for libraries at that path from its own."""
    elf.copy_stripped(source, target)
    elf.patch(target, "--set-rpath", f"$ORIGIN/{libraries}")


def assemble(build: Path, folder: Path) -> None:
    made = shutil.ignore_patterns("__pycache__", "bin", "*.so")
    shutil.copytree(ROOT / "tests/gpu/bundle", folder, ignore=made, dirs_exist_ok=True)
    shutil.copytree(ROOT / "client/python/rdmad", folder / "rdmad", ignore=made)
    for helper in ("tools/cluster.py", "tests/bench/targets.py", "tests/python/fp8_reference.py"):
        shutil.copy(ROOT / helper, folder)

    programs = [build / "bin" / name for name in PROGRAMS]
    extension = build / "client/python/_core.abi3.so"
    for program in programs:
        copy_binary(program, folder / "rdmad/bin" / program.name, "../../lib")
    copy_binary(extension, folder / "rdmad" / extension.name, "../lib")
    for name, library in elf.libraries_of([*programs, extension]).items():
        if name not in (elf.CXX_RUNTIME, elf.UNWINDER):  # The machine's PyTorch loads its own.
            copy_binary(library, folder / "lib" / name, ".")


def add_backends(wheels: list[Path], folder: Path) -> None:
    """Adds the extension's one dependency, for this Python and for those of the wheels."""
    for wheel in wheels:
        shutil.unpack_archive(wheel, folder, "zip")
    installed = Path(sysconfig.get_path("platlib")) / "nanobind_backend"
    shutil.copytree(installed, folder / installed.name, dirs_exist_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("backends", type=Path, nargs="*", help="wheels of nanobind-backend")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        assemble(arguments.build, Path(folder))
        add_backends(arguments.backends, Path(folder))
        zipapp.create_archive(folder, arguments.bundle, compressed=True)
    size = arguments.bundle.stat().st_size
    print(f"{arguments.bundle} has {size / 2**20:.0f} MiB. Copy it to the GPU machine, and run:")
    print(f"  python3 {arguments.bundle.name}")
    return int(size > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
