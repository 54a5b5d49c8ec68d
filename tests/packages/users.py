"""A user with no rights, who has only what a package installed."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from tools import weights
from tools.cluster import reserved_port

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

SYNC = Path(__file__).with_name("sync.py").read_text()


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

    def check_python(self):
        """Returns what sync.py prints."""
        assert json.loads(self.run("rdmad-job", "rdmactl", "status", "--json"))["ready"]
        return self.run("python", "-c", SYNC)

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
