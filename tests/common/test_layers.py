"""The product's folders form layers: none depends on itself by way of another."""

import collections
import graphlib
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRODUCT = ("client", "common", "daemon", "kernels", "transports")
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def includes_between_folders(root):
    """Gives, for each folder and each other that it includes from, one file that does so."""
    search_path = [root, *root.glob("*/include")]
    uses = collections.defaultdict(dict)
    for path in sorted(path for top in PRODUCT for path in (root / top).rglob("*")):
        if path.suffix not in (".cc", ".cu", ".h"):
            continue
        for name in INCLUDE.findall(path.read_text()):
            # A generated header does not exist here, but its folder may.
            headers = (start / name for start in [path.parent, *search_path])
            header = next((header for header in headers if header.exists()), root / name)
            if header.parent != path.parent and header.parent.is_dir():
                folder, used = (str(file.parent.relative_to(root)) for file in (path, header))
                uses[folder].setdefault(used, f"{path.relative_to(root)} includes {name}")
    return uses


def find_cycle(uses):
    """Gives the includes that form one cycle, or none."""
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        folders = error.args[1]
        return sorted(uses[user][used] for used, user in itertools.pairwise(folders))
    return []


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_no_folders_of_the_product_form_a_cycle():
    uses = includes_between_folders(ROOT)
    assert "daemon/engine" in uses["daemon/pull"]
    assert "client/include/rdmad" in uses["client/session"]
    assert find_cycle(uses) == []


def test_a_cycle_is_found_and_its_includes_are_named(tmp_path):
    write_tree(
        tmp_path,
        {
            "common/text.h": "",
            "daemon/a/a.h": '#include "common/text.h"\n#include "daemon/b/b.h"\n',
            "daemon/b/b.h": '#include "absl/time/time.h"\n#include "kernels/box.h"\n',
            "kernels/box.h": "",
        },
    )
    assert find_cycle(includes_between_folders(tmp_path)) == []

    write_tree(tmp_path, {"kernels/box.cc": '#include "daemon/a/a.h"\n'})
    assert find_cycle(includes_between_folders(tmp_path)) == [
        "daemon/a/a.h includes daemon/b/b.h",
        "daemon/b/b.h includes kernels/box.h",
        "kernels/box.cc includes daemon/a/a.h",
    ]


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({}, None),
        (
            {"daemon/left/CMakeLists.txt": "rdmad_layer(SOURCES left.cc USES right)"},
            "daemon/left may not use daemon/right",
        ),
        (
            {"daemon/low/CMakeLists.txt": "rdmad_layer(SOURCES low.cc USES left)"},
            "daemon/low may not use daemon/left",
        ),
        (
            {"daemon/left/left.h": '#include "daemon/right/right.h"\n'},
            "daemon/left/left.h: error: right is not among the USES",
        ),
        (
            {"daemon/low/low.h": "namespace rdmad::left {\nclass Left;\n}\n"},
            "daemon/low/low.h: error: left is not among the USES",
        ),
    ],
    ids=["in order", "same row", "higher row", "include", "forward declaration"],
)
def test_the_build_enforces_the_order(tmp_path, change, complaint):
    project = f"""
        cmake_minimum_required(VERSION 3.25)
        project(layers CXX)
        include("{ROOT}/cmake/settings.cmake")
        include("{ROOT}/cmake/targets.cmake")
        include("{ROOT}/cmake/layers.cmake")
        add_subdirectory(daemon)
    """
    tree = {
        "CMakeLists.txt": project,
        "daemon/CMakeLists.txt": 'rdmad_layers("low" "right left")',
        "daemon/low/CMakeLists.txt": "rdmad_layer(SOURCES low.cc)",
        "daemon/low/low.cc": "",
        "daemon/low/low.h": "",
        "daemon/left/CMakeLists.txt": "rdmad_layer(SOURCES left.cc USES low)",
        "daemon/left/left.cc": '#include "daemon/low/low.h"\n',
        "daemon/right/CMakeLists.txt": "rdmad_layer(USES low)",
        "daemon/right/right.h": "",
    }
    write_tree(tmp_path, tree | change)
    for arguments in (["-G", "Ninja", "-B", "build"], ["--build", "build"]):
        result = subprocess.run(
            ["cmake", *arguments], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            break
    output = " ".join((result.stdout + result.stderr).split())
    assert (result.returncode == 0) == (complaint is None), output
    assert (complaint or "") in output
