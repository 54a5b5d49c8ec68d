"""The licences of the code that the wheel carries."""

import importlib.metadata
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# The conda-forge packages whose headers put code into our own binaries.
COMPILED_IN = ("cli11", "libfabric", "nlohmann_json", "rdma-core", "tomlplusplus", "xxhash")

PREFACE = """\
This wheel carries the software below. Each library in rdmad.libs/ is conda-forge's build of that
name, with its file renamed and stripped, and may be replaced by a compatible one. The recipe of
each build names its source archive and its patches, and is in that package's info/recipe/.
"""


@dataclass(frozen=True)
class Component:
    title: str
    licence: str
    origin: str
    texts: list[Path]

    def __str__(self) -> str:
        if not self.texts:
            raise LookupError(f"{self.title} comes with no licence file, so it cannot be carried")
        head = f"{'=' * 100}\n{self.title}\nLicence: {self.licence}\nFrom: {self.origin}"
        return "\n\n".join([head, *(text.read_text(errors="replace") for text in self.texts)])


def notices(toolchain: Path, libraries: Iterable[Path]) -> str:
    """The notices for those libraries of the toolchain, and for what is compiled in."""
    records = [json.loads(path.read_text()) for path in toolchain.glob("conda-meta/*.json")]
    packages = {record["name"]: record for record in records}
    owners = {file: record["name"] for record in records for file in record["files"]}
    names = {owners[str(file.resolve().relative_to(toolchain.resolve()))] for file in libraries}
    components = [_conda_package(packages[name]) for name in sorted(names.union(COMPILED_IN))]
    return "\n".join([PREFACE, *map(str, [*components, _nanobind()])])


def _conda_package(record: dict[str, str]) -> Component:
    unpacked = Path(record["extracted_package_dir"])
    about = json.loads((unpacked / "info/about.json").read_text())
    return Component(
        title=f"{record['name']} {record['version']} (build {record['build']})",
        licence=record["license"],
        origin=about["home"],
        texts=sorted(path for path in unpacked.glob("*/licenses/**/*") if path.is_file()),
    )


def _nanobind() -> Component:
    package = importlib.metadata.distribution("nanobind")
    return Component(
        title=f"nanobind {package.version}",
        licence="BSD-3-Clause",
        origin="https://github.com/wjakob/nanobind",
        texts=[Path(file.locate()) for file in package.files or () if file.name == "LICENSE"],
    )
