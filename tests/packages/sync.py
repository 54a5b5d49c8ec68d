"""Imports the modules that its arguments name, in that order, and syncs between two daemons.

It prints the releases of Python and glibc, and the C++ runtimes that the process has loaded.
"""

import importlib
import json
import os
import sys
from pathlib import Path

for name in [*sys.argv[1:], "numpy", "rdmad"]:
    importlib.import_module(name)
numpy, rdmad, torch, grpc = map(sys.modules.get, ("numpy", "rdmad", "torch", "grpc"))
arrays = torch or numpy


def message_of(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError(f"{call} raised nothing")


assert rdmad.__file__.startswith(sys.prefix)
listen = "127.0.0.1:0"
with rdmad.start(listen=listen) as a, rdmad.start(listen=listen, join=a.address) as b:
    sent, into = arrays.arange(1e6), {"w": arrays.zeros(10**6)}
    with a.connect() as trainer, b.connect() as server:
        for version in (1, 2, 3):
            sent += 1
            trainer.push("policy", {"w": sent}, version=version)
            if version == 3:  # The client must notice, by means that depend on Python's release.
                replaced, into["w"] = into["w"], arrays.zeros(10**6)
            report = server.pull("policy", into=into, version=version)
            assert (sent == into["w"]).all()
            assert report.bytes_by_transport == {"tcp": sent.nbytes}
        assert (replaced == sent - 1).all()

        # Exceptions, and numbers in their messages, are what two C++ runtimes would upset.
        wrong = {"w": arrays.zeros(12345)}
        assert "12345" in message_of(rdmad.Error, server.pull, "policy", into=wrong).replace(
            ",", ""
        )
        if torch:
            assert "12345" in message_of(RuntimeError, torch.add, sent, wrong["w"])
        if grpc:
            with grpc.insecure_channel(a.address) as channel:
                check = channel.unary_unary("/grpc.health.v1.Health/Check")
                assert check(b"", timeout=60) == b"\x08\x01"  # SERVING

mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
print(
    json.dumps(
        {
            "python": sys.version_info[:2],
            "glibc": os.confstr("CS_GNU_LIBC_VERSION"),
            "runtimes": sorted(Path(path).name for path in mapped if "libstdc++" in path),
        }
    )
)
