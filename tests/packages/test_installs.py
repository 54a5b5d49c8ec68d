"""Each way of installing runs a sync between two daemons, as a user with no rights."""

import os
import re
import shutil

import pytest

from tests.packages.users import User, shell
from tools.cluster import ROOT

pytestmark = pytest.mark.timeout(2400)


def test_the_deb(deb, folder, model):
    shell("dpkg-deb", "--extract", deb, folder / "root")
    User(folder, folder / "root/usr").check_programs(model)
    needs = shell("dpkg-deb", "--field", deb, "Depends")
    assert "libgrpc" in needs
    assert not re.search("verbs|rdmacm|fabric|cuda", needs)


def test_pip_from_a_git_url(folder, model):
    """It builds the last commit. The settings only let it share this tree's compiler cache."""
    shell("/usr/bin/python3", "-m", "venv", folder / "env")
    variables = {
        "CMAKE_ARGS": "-DRDMAD_WERROR=ON -DCMAKE_CXX_COMPILER_LAUNCHER=ccache",
        "CCACHE_BASEDIR": str(folder),
        "TMPDIR": str(folder),
    }
    requirements = ["numpy", f"git+file://{ROOT}", "--config-settings=build-dir=build"]
    shell(folder / "env/bin/pip", "install", "--quiet", *requirements, env=os.environ | variables)
    user = User(folder, folder / "env")
    user.check_python()
    user.check_programs(model)


def test_a_program_built_with_find_package(folder):
    shell("cmake", "--install", ROOT / "build", "--prefix", folder / "prefix")
    shutil.copytree(ROOT / "tests/packages/consumer", folder / "source")
    user = User(folder, folder / "prefix")
    user.run("cmake", "-S", "source", "-B", "build")
    user.run("cmake", "--build", "build")
    with user.two_daemons():
        assert user.run("build/consumer", "a", "b") == "F32 1 2 3 4 over tcp\n"
