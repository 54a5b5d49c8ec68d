"""The shared libraries that a binary needs, for the packages that carry their own."""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

# A process has one of each, which must be the one that its Python and its drivers use.
_C_RUNTIME = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s))\.so.*")

CXX_RUNTIME = "libstdc++.so.6"


def libraries_of(binaries: Iterable[Path]) -> dict[str, Path]:
    """Maps the name of each library that these load, but for the C runtime, to its file."""
    listing = subprocess.check_output(["ldd", *binaries], text=True)
    found = re.findall(r"(\S+) => (/\S+)", listing)
    return {name: Path(path) for name, path in found if not _C_RUNTIME.fullmatch(name)}


def copy_stripped(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["strip", "-o", target, source], check=True)


def patch(binary: Path, *arguments: str) -> None:
    subprocess.run(["patchelf", *arguments, binary], check=True)
