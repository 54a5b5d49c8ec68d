"""The one wheel, on the Pythons and the systems that users have."""

import itertools
import json
import os
import re
import shutil
import sys
import sysconfig
import zipfile

import pytest

from tests.packages.users import SYNC, User, shell
from tools.cluster import ROOT

pytestmark = pytest.mark.timeout(1200)

# That of GCC 7, which is the oldest that manylinux_2_28 allows a system to have.
OLD_RUNTIME = ("libstdcxx-ng=7.5", "libstdc++.so.6.0.24")
OUR_RUNTIME = "libstdc++-rdmad.so.6"


@pytest.fixture(scope="module")
def wheel():
    (path,) = (ROOT / "dist").glob("*.whl")
    return path


def conda(folder, *packages):
    shell(sys.executable, "-m", "tools.conda", folder, "--without=icu", *packages, cwd=ROOT)


def install(prefix, *requirements):
    pip = [prefix / "bin/python", "-m", "pip"]
    shell(*pip, "install", "--quiet", "--only-binary=:all:", *requirements)


def test_it_carries_its_libraries_and_their_notices(wheel):
    assert re.search(r"-cp310-abi3-manylinux_2_28_\w+\.whl$", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (notices,) = (archive.read(name).decode() for name in names if "NOTICES" in name)
    libraries = " ".join(name for name in names if name.startswith("rdmad.libs/"))
    assert not re.search(r"verbs|rdmacm|fabric|mlx|efa\b|cuda", libraries)
    for library, package in {"grpc": "libgrpc", "ssl": "openssl", "stdc++": "libstdcxx"}.items():
        assert f"lib{library}-rdmad.so" in libraries
        assert f"\n{package} " in notices
    assert "Apache License" in notices
    assert "rdmad_verl_plugin/__init__.py" in names


def test_it_reads_nothing_from_where_it_was_built(wheel):
    toolchain = os.fsencode(ROOT / ".cache/toolchain")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if toolchain in archive.read(name)] == []
        assert b"/nonexistent/" in archive.read("rdmad.libs/libcrypto-rdmad.so.3")


@pytest.mark.parametrize(("python", "least"), [("python=3.10", [3, 10]), ("python", [3, 15])])
def test_it_runs_on_the_oldest_python_and_the_newest(wheel, folder, model, python, least):
    conda(folder / "env", python, "pip")
    install(folder / "env", wheel, "numpy")
    user = User(folder, folder / "env")
    assert json.loads(user.check_python())["python"] >= least
    user.check_programs(model)


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root to enter another root")
def test_it_runs_in_a_root_with_glibc_2_28(wheel, folder):
    """The root has nothing but glibc, libstdc++, libgcc and a Python."""
    root = folder / "root"
    conda(folder / "system", "sysroot_linux-64=2.28", "libgcc-ng=7.5", OLD_RUNTIME[0])
    shutil.copytree(next(folder.glob("system/*/sysroot/lib64")), root / "lib64", symlinks=True)
    for library in ("libstdc++.so.6", "libgcc_s.so.1"):
        shutil.copy((folder / "system/lib" / library).resolve(), root / "lib64" / library)
    conda(root / "env", "python=3.10", "pip")
    for newer in (root / "env/lib").glob("libstdc++*"):
        newer.unlink()
    install(root / "env", wheel, "numpy")
    enter = """for shown in dev proc sys; do mkdir $shown && mount --rbind /$shown $shown; done
        mkdir --mode=1777 tmp
        exec chroot --userspec=65534:65534 . "$@"
    """
    command = ["unshare", "--mount", "sh", "-ec", enter, "sh", "/env/bin/python", "-c", SYNC]
    said = json.loads(shell(*command, cwd=root))
    assert said["glibc"] == "glibc 2.28"


@pytest.fixture(scope="module")
def beside_torch(wheel, tmp_path_factory):
    """An environment with the wheel, which also sees this one's torch and grpcio."""
    folder = tmp_path_factory.mktemp("beside")
    shell(sys.executable, "-m", "venv", folder / "env")
    install(folder / "env", wheel)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("platlib"))
    conda(folder / "old", OLD_RUNTIME[0])
    return folder


@pytest.mark.parametrize("order", itertools.permutations(["rdmad", "torch", "grpc"]), ids=",".join)
@pytest.mark.parametrize("old_system", [False, True], ids=["this_libstdc++", "old_libstdc++"])
def test_it_works_beside_torch_and_grpcio(beside_torch, order, old_system):
    variables = {"LD_LIBRARY_PATH": str(beside_torch / "old/lib")} if old_system else {}
    said = shell(beside_torch / "env/bin/python", "-c", SYNC, *order, env=variables, cwd="/")
    ours, systems = json.loads(said)["runtimes"]
    assert ours == OUR_RUNTIME
    assert (systems == OLD_RUNTIME[1]) == old_system
