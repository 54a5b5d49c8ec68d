"""What a supervisor keeps on its node: a folder, the job's certificates and the daemon."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rdmad._daemon import DaemonProcess
from rdmad._errors import UnavailableError
from rdmad._launch import folders
from rdmad._launch.messages import Spec
from rdmad._programs import PROGRAMS

CA, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"

_CERTIFICATE_DAYS = 3650  # As long as its CA lasts. Nothing renews it, and it ends with the job.
_LOG_INTERVAL_SECONDS = 0.25
_DEFAULT_VARIABLES = {"RDMAD_LOG_LEVEL": "warning"}  # The log goes to the job's standard error.


class Node:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.folder = Path(spec.folder)
        self._is_claimed = False
        self._daemon: DaemonProcess | None = None

    def claim_folder(self) -> None:
        folders.claim(self.folder)
        self._is_claimed = True

    def make_certificates(self) -> dict[str, str]:
        """Returns the text of each file that a daemon needs. The CA's own key is thrown away."""
        drafts = self.folder / "drafts"
        command = [f"{PROGRAMS}/rdmactl", "certs", str(drafts), f"--days={_CERTIFICATE_DAYS}"]
        try:
            made = subprocess.run(command, capture_output=True, text=True, check=False)
            if made.returncode != 0:
                raise UnavailableError(f"cannot make the job's certificates: {made.stderr.strip()}")
            return {name: (drafts / name).read_text() for name in (CA, CERTIFICATE, KEY)}
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    def install_certificates(self, files: dict[str, str]) -> None:
        """Each becomes a link to a deleted file that only this process holds open.

        So no key is left behind even if this process is killed.
        """
        for name in (CA, CERTIFICATE, KEY):
            path = self.folder / name
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            path.unlink()
            os.write(descriptor, files[name].encode())
            path.symlink_to(Path("/proc/self").resolve() / "fd" / str(descriptor))

    async def start_daemon(self, **network: str) -> str:
        """Returns the daemon's address once it is ready. The user's settings beat `network`."""
        settings = {
            "drain_seconds": "0",  # It stops only when nobody is left to read from it.
            **network,
            **self._spec.settings,
            "socket": str(self.folder / folders.SOCKET),
            "socket_access": "owner",
            "node_name": self._spec.name,
        }
        if network:
            settings["tls_dir"] = str(self.folder)
        # A launcher shows each rank its own GPUs, but the daemon serves all ranks of the node.
        hidden = ("RDMAD_", "CUDA_VISIBLE_DEVICES")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
        environment = inherited | _DEFAULT_VARIABLES | self._spec.variables
        self._daemon = DaemonProcess(settings, environment, self.folder / folders.LOG)
        address = await asyncio.to_thread(self._daemon.wait_until_ready)
        (self.folder / folders.READY).touch()
        return address

    async def relay_log(self) -> None:
        """Copies the daemon's log to standard error, where it outlasts the folder."""
        assert self._daemon is not None
        with (self.folder / folders.LOG).open(errors="replace") as log:
            while (status := self._daemon.exit_status()) is None:
                _print(log.read())
                await asyncio.sleep(_LOG_INTERVAL_SECONDS)
            _print(log.read())
        _print(f"rdmad: the daemon of {self._spec.name} has exited, with status {status}\n")

    def close(self) -> None:
        # The folder goes first: a launcher that has sent SIGTERM may not wait for the daemon.
        if self._is_claimed:
            shutil.rmtree(self.folder, ignore_errors=True)
        if self._daemon:
            self._daemon.stop()
            shutil.rmtree(self.folder, ignore_errors=True)  # A daemon that was starting remakes it.


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # Whoever read the job's output may have gone.
        print(text, end="", file=sys.stderr, flush=True)
