"""Each way of installing runs a sync between two daemons, as a user with no rights."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import zipfile

import pytest

from tools import weights
from tools.cluster import ROOT, reserved_port

pytestmark = pytest.mark.timeout(2400)

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

PYTHON_SYNC = """
import numpy, rdmad
with rdmad.start(listen="127.0.0.1:0") as a, rdmad.start(listen="127.0.0.1:0", join=a.address) as b:
    sent, got = numpy.arange(1e6), numpy.zeros(10**6)
    with a.connect() as trainer, b.connect() as server:
        trainer.push("policy", {"w": sent})
        report = server.pull("policy", into={"w": got})
    assert (sent == got).all() and report.bytes_by_transport == {"tcp": sent.nbytes}
"""


def shell(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


class User:
    """Knows of nothing but the programs under `prefix`."""

    def __init__(self, folder, prefix):
        self.folder = folder
        self.options = {"cwd": folder, "env": {"PATH": f"{prefix}/bin:/usr/bin:/bin"}, **NOBODY}

    def run(self, *command):
        return shell(*command, **self.options)

    @contextlib.contextmanager
    def two_daemons(self):
        with contextlib.ExitStack() as stack:
            catalog = f"127.0.0.1:{stack.enter_context(reserved_port())}"
            for name, listen in (("a", catalog), ("b", "127.0.0.1:0")):
                flags = ["--node-name", name, "--socket", name, "--listen", listen]
                daemon = subprocess.Popen(["rdmad", *flags, "--join", catalog], **self.options)
                stack.enter_context(daemon)
                stack.callback(daemon.terminate)
                self.run("rdmactl", "status", "--wait=60", "--socket", name)
            yield

    def check_programs(self, model):
        weights.save(self.folder / "in.safetensors", model)
        with self.two_daemons():
            self.run("rdmactl", "push", "policy", "in.safetensors", "--socket=a")
            report = json.loads(
                self.run("rdmactl", "pull", "policy", "out", "--socket=b", "--json")
            )
        assert set(report["bytes_by_transport"]) == {"tcp"}
        assert weights.load(self.folder / "out/model.safetensors") == model
        assert json.loads(self.run("rdmactl", "doctor", "--json", "--socket=none"))["ok"]
        assert "--drain-seconds" in self.run("man", "--no-hyphenation", "rdmad")
        assert "timeline" in self.run("man", "rdmactl")


def check_python(folder, model, *requirement, **variables):
    shell("/usr/bin/python3", "-m", "venv", folder / "env")
    pip = [folder / "env/bin/pip", "install", "--quiet", "numpy", *requirement]
    shell(*pip, env=os.environ | variables)
    user = User(folder, folder / "env")
    user.run("python", "-c", PYTHON_SYNC)
    user.check_programs(model)


def test_the_deb(deb, folder, model):
    shell("dpkg-deb", "--extract", deb, folder / "root")
    User(folder, folder / "root/usr").check_programs(model)
    needs = shell("dpkg-deb", "--field", deb, "Depends")
    assert "libgrpc" in needs
    assert not re.search("verbs|rdmacm|fabric|cuda", needs)


def test_the_wheel(folder, model):
    (wheel,) = (ROOT / "dist").glob("*.whl")
    check_python(folder, model, wheel)
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if name.startswith("rdmad.libs/lib")]
    assert not re.search("verbs|rdmacm|fabric|mlx|efa\\b|cuda", " ".join(libraries))
    (package,) = folder.glob("env/lib/*/site-packages/rdmad")
    for binary in [*package.glob("bin/*"), *package.glob("*.so")]:
        outside = re.findall(r"(\S+)\.so\S* => (?:/(?:usr/)?lib|not found)", shell("ldd", binary))
        assert set(outside) <= {"libc", "libm", "libgcc_s", "libstdc++", "libz", "libatomic"}


def test_pip_from_a_git_url(folder, model):
    """It builds the last commit. The settings only let it share this tree's compiler cache."""
    check_python(
        folder,
        model,
        f"git+file://{ROOT}",
        "--config-settings=build-dir=build",
        CMAKE_ARGS="-DRDMAD_WERROR=ON -DCMAKE_CXX_COMPILER_LAUNCHER=ccache",
        CCACHE_BASEDIR=str(folder),
        TMPDIR=str(folder),
    )


def test_a_program_built_with_find_package(folder):
    shell("cmake", "--install", ROOT / "build", "--prefix", folder / "prefix")
    shutil.copytree(ROOT / "tests/packages/consumer", folder / "source")
    user = User(folder, folder / "prefix")
    user.run("cmake", "-S", "source", "-B", "build")
    user.run("cmake", "--build", "build")
    with user.two_daemons():
        assert user.run("build/consumer", "a", "b") == "F32 1 2 3 4 over tcp\n"
