"""Separates the part of GCC's runtime that every manylinux_2_28 system has from the newer part.

Each symbol of libstdc++ and libgcc_s has a version, such as GLIBCXX_3.4.30, and the loader binds a
reference only to a definition of the same version. Once the newer versions have names of our own,
their symbols always come from the wheel's copies, so that every system runs the same mix.
"""

import io
import re
import struct
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable

_NEWEST_ON_EVERY_SYSTEM = {b"GLIBCXX": (3, 4, 24), b"CXXABI": (1, 3, 11), b"GCC": (7, 0, 0)}
_VERSION = re.compile(rb"(?<=\0)(GLIBCXX|CXXABI|GCC)_([\d.]+)(?=\0)")
_PRIVATE_START = b"RDM"  # It replaces as many letters, so that nothing in the file moves.


def make_newer_ones_private(binary: Path) -> None:
    """Renames the newer versions that a binary defines or needs."""
    image = bytearray(binary.read_bytes())
    sections = {
        section.name: slice(section["sh_offset"], section["sh_offset"] + section["sh_size"])
        for section in ELFFile(io.BytesIO(image)).iter_sections()
    }

    def replace(section: str, old: bytes, new: bytes) -> None:
        if place := sections.get(section):
            image[place] = image[place].replace(old, new)

    for version in _VERSION.finditer(bytes(image[sections[".dynstr"]])):
        name, family, number = version[0], version[1], version[2]
        if tuple(map(int, number.split(b"."))) > _NEWEST_ON_EVERY_SYSTEM[family]:
            private = _PRIVATE_START + name[len(_PRIVATE_START) :]
            replace(".dynstr", name + b"\0", private + b"\0")
            for table in (".gnu.version_d", ".gnu.version_r"):  # Each entry has its name's hash.
                replace(table, _hash(name), _hash(private))
    binary.write_bytes(image)


def _hash(name: bytes) -> bytes:
    return struct.pack("=I", ELFHashTable.elf_hash(name))
