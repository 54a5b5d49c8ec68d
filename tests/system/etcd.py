"""A real etcd on loopback."""

import base64
import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.needs import missing
from tests.system.helpers import eventually
from tools.cluster import ROOT, reserved_port

PROGRAM = Path(os.environ.get("RDMAD_TEST_ETCD", ROOT / ".cache/etcd/usr/bin/etcd"))


def _request(port, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as server:
        server.request(method, path, body)
        response = server.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise OSError(text)
    return text


class Member:
    def __init__(self, folder, name, ports):
        self.name = name
        self.client_port, self.peer_port, self.metrics_port = ports
        self.address = f"127.0.0.1:{self.client_port}"
        self.peer_url = f"http://127.0.0.1:{self.peer_port}"
        self.data = folder / name
        self.log = folder / f"{name}.log"
        self.process = None

    def metric(self, name):
        page = _request(self.metrics_port, "GET", "/metrics")
        return float(re.search(rf"^{name} (\S+)$", page, re.MULTILINE)[1])

    def is_healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(OSError):
            return json.loads(_request(self.metrics_port, "GET", "/health"))["health"] == "true"
        return False


class Etcd:
    """A cluster, as a context manager. Give `url` to --join. Members are named by their index.

    `tls` is a folder with tls.crt and tls.key for the client ports.
    """

    def __init__(self, size=1, *flags, tls=None):
        if not PROGRAM.exists():
            missing("no etcd; ./dev test unpacks it")
        self._folder = tempfile.TemporaryDirectory(prefix="rdmad-etcd-")
        self._flags = [str(flag) for flag in flags]
        self._scheme = "https" if tls else "http"
        if tls:
            self._flags += [f"--cert-file={tls / 'tls.crt'}", f"--key-file={tls / 'tls.key'}"]
        self._ports = contextlib.ExitStack()
        ports = [self._ports.enter_context(reserved_port()) for _ in range(3 * size)]
        self.members = [
            Member(Path(self._folder.name), f"m{i}", ports[i::size]) for i in range(size)
        ]
        self.url = "etcd://" + ",".join(member.address for member in self.members)

    def __enter__(self):
        try:
            self.restart(*range(len(self.members)))
            self.wait_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for index in range(len(self.members)):
            self.kill(index)
        self._ports.close()
        self._folder.cleanup()

    def kill(self, index=0):
        if process := self.members[index].process:
            process.kill()
            process.wait()

    def stop(self, index=0):
        self.members[index].process.send_signal(signal.SIGSTOP)

    def resume(self, index=0):
        self.members[index].process.send_signal(signal.SIGCONT)

    def restart(self, *indexes):
        """Kills those members if they run, and starts them on their data. It does not wait."""
        for index in indexes or [0]:
            self.kill(index)
            self._spawn(self.members[index])

    def wipe(self):
        """Restarts every member with no data."""
        for index, member in enumerate(self.members):
            self.kill(index)
            shutil.rmtree(member.data)
        self.restart(*range(len(self.members)))

    def wait_healthy(self):
        """No member may be killed or stopped."""
        eventually(lambda: all(member.is_healthy() for member in self.members))

    def leader(self):
        """No member may be killed or stopped."""
        name = "etcd_server_is_leader"
        return eventually(lambda: [i for i, m in enumerate(self.members) if m.metric(name)])[0]

    def call(self, path, **fields):
        """Calls the first member's JSON API, as in call("kv/put", key=b"k"). Not with TLS."""
        body = json.dumps(fields, default=lambda data: base64.b64encode(data).decode())
        return json.loads(_request(self.members[0].client_port, "POST", f"/v3/{path}", body))

    def list_keys(self):
        found = self.call("kv/range", key=b"\0", range_end=b"\0", keys_only=True)
        return [base64.b64decode(entry["key"]).decode() for entry in found.get("kvs", [])]

    def _spawn(self, member):
        client_url = f"{self._scheme}://{member.address}"
        command = [
            *[PROGRAM, f"--name={member.name}", f"--data-dir={member.data}"],
            *[f"--listen-client-urls={client_url}", f"--advertise-client-urls={client_url}"],
            f"--listen-peer-urls={member.peer_url}",
            f"--initial-advertise-peer-urls={member.peer_url}",
            "--initial-cluster=" + ",".join(f"{m.name}={m.peer_url}" for m in self.members),
            f"--listen-metrics-urls=http://127.0.0.1:{member.metrics_port}",
            *["--heartbeat-interval=50", "--election-timeout=500", *self._flags],
        ]
        # No proxy, and none of the user's ETCD_* settings.
        environment = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine == "aarch64" else {}
        with member.log.open("a") as log:
            member.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
