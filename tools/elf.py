"""The shared libraries that a binary needs, for the packages that carry their own."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

_GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv))\.so.*")

# These keep state, so a process must use one copy of each, whoever else it has loaded.
CXX_RUNTIME = "libstdc++.so.6"
UNWINDER = "libgcc_s.so.1"


def libraries_of(binaries: Iterable[Path]) -> dict[str, Path]:
    """Maps the name of each library that these load, apart from glibc, to its file."""
    listing = subprocess.check_output(["ldd", *binaries], text=True)
    found = re.findall(r"(\S+) => (/.*) \(0x", listing)
    return {name: Path(path) for name, path in found if not _GLIBC.fullmatch(name)}


def copy_stripped(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "-o", target, source], check=True)


def patch(binary: Path, *arguments: str) -> None:
    subprocess.run(["patchelf", *arguments, binary], check=True)
