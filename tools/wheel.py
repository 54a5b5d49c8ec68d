"""Turns a wheel that was built against conda-forge's libraries into one that carries them.

auditwheel would do this, but it never copies libstdc++ or libgcc_s, and those libraries need newer
ones than manylinux_2_28 has. It still has the last word: it checks the result, and tags it.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import elf, symbol_versions
from tools.notices import notices


def private_name(library: str) -> str:
    """A name under which no other package's copy of the library can be taken for ours."""
    return library.replace(".so", "-rdmad.so", 1)


def forget_folder(binary: Path, folder: Path) -> None:
    """Points each path into that folder, such as OpenSSL's for its configuration, at nothing.

    Whoever could make the builder's folder on a node could otherwise run code in the daemon.
    """
    old = os.fsencode(folder.resolve())
    binary.write_bytes(binary.read_bytes().replace(old, b"/nonexistent".ljust(len(old), b"/")))


def carry_libraries(tree: Path, toolchain: Path) -> list[Path]:
    """Copies in what the unpacked wheel's binaries load, and returns the originals."""
    (extension,) = tree.glob("rdmad/*.so")
    binaries = [extension, *tree.glob("rdmad/bin/*")]
    libraries = elf.libraries_of(binaries)
    folder = tree / "rdmad.libs"
    for name, source in libraries.items():
        elf.copy_stripped(source, folder / private_name(name))
        elf.patch(folder / private_name(name), "--set-soname", private_name(name))
    renames = [word for old in libraries for word in ("--replace-needed", old, private_name(old))]
    for binary in [*binaries, *folder.iterdir()]:
        symbol_versions.make_newer_ones_private(binary)
        elf.patch(binary, *renames)
        elf.patch(binary, "--set-rpath", f"$ORIGIN/{os.path.relpath(folder, binary.parent)}")
        forget_folder(binary, toolchain)
    # Two copies of a runtime in one process would disagree about exceptions and locales. glibc
    # loads the system's unwinder, and torch the system's libstdc++. So those go first in the search
    # for symbols, and our copies supply only the symbols that are newer than manylinux_2_28.
    for binary in binaries:
        elf.patch(binary, "--add-needed", elf.UNWINDER)
    elf.patch(extension, "--add-needed", elf.CXX_RUNTIME)
    return list(libraries.values())


def run(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("toolchain", type=Path, help="the conda-forge folder it was built with")
    parser.add_argument("into", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run("wheel", "unpack", "--dest", scratch, arguments.wheel)
        (tree,) = scratch.iterdir()
        libraries = carry_libraries(tree, arguments.toolchain)
        (metadata,) = tree.glob("*.dist-info")
        (metadata / "THIRD_PARTY_NOTICES.txt").write_text(notices(arguments.toolchain, libraries))
        run("wheel", "pack", "--dest-dir", scratch, tree)
        (packed,) = scratch.glob("*.whl")
        tag = [f"--plat=manylinux_2_28_{platform.machine()}", "--only-plat"]
        run("auditwheel", "repair", *tag, "--patcher=none", "--wheel-dir", arguments.into, packed)


if __name__ == "__main__":
    main()
