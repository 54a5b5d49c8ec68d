"""Installs packages of conda-forge into a folder, for what Debian and Ubuntu lack."""

import argparse
import asyncio
import os
from pathlib import Path

import rattler


async def install(folder: Path, specs: list[str], without: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        constraints=[f"{name}<0" for name in without],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    # The packages stay unpacked beside the folder, because tools/notices.py reads their licences.
    await rattler.install(records, folder, cache_dir=folder.parent / "conda", show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("specs", nargs="+", help="such as libfabric1=2.6")
    parser.add_argument(
        "--without", action="append", default=[], help="choose builds that do not need this package"
    )
    arguments = parser.parse_args()
    asyncio.run(install(arguments.folder.resolve(), arguments.specs, arguments.without))
    os._exit(0)  # A thread of rattler's may still be in Python, and would abort an orderly exit.


if __name__ == "__main__":
    main()
