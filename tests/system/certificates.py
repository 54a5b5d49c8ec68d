"""Certificates that `rdmactl certs` would not make, from the openssl command."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tools.cluster import finish, start

NODE_FILES = ("ca.crt", "tls.crt", "tls.key")

_CONFIG = """
[ca]
default_ca = test
[test]
database = index
new_certs_dir = .
rand_serial = yes
default_md = sha256
policy = policy
x509_extensions = extensions
[policy]
commonName = supplied
[extensions]
subjectAltName = {names}
extendedKeyUsage = {uses}
"""


def certs(folder, *flags):
    """Runs `rdmactl certs`, and returns the folder."""
    finish(start("rdmactl", "certs", folder, *flags, "--json"))
    return folder


def openssl(*arguments, cwd=None):
    command = ["openssl", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def issue(ca, folder, names="DNS:rdmad", uses="serverAuth,clientAuth", seconds=(-600, 600)):
    """Fills `folder` from the CA in the folder `ca`. `seconds` is its life, counted from now."""
    folder.mkdir()
    shutil.copy(ca / "ca.crt", folder)
    begins, ends = (time.strftime("%y%m%d%H%M%SZ", time.gmtime(time.time() + s)) for s in seconds)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "index").touch()
        Path(scratch, "config").write_text(_CONFIG.format(names=names, uses=uses))
        openssl(
            *["req", "-new", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"],
            *["-subj", "/CN=test", "-keyout", folder / "tls.key", "-out", "request"],
            cwd=scratch,
        )
        openssl(
            *["ca", "-batch", "-notext", "-config", "config", "-in", "request"],
            *["-cert", ca / "ca.crt", "-keyfile", ca / "ca.key", "-out", folder / "tls.crt"],
            *["-startdate", begins, "-enddate", ends],
            cwd=scratch,
        )
    return folder
