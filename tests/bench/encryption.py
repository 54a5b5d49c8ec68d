"""What it costs to encrypt weights on TCP."""

import statistics
import tempfile

from tests.bench.node import ROUNDS
from tests.bench.workload import ROUTES, measure
from tests.system.certificates import certs
from tools.cluster import finish, start

CIPHER_RUNS = 5


def measure_round(folder):
    """Both steps have TLS on the control port, so that only the weights' encryption differs."""
    plain = measure("tcp", "--tls-dir", folder, "--encrypt=none")
    cipher = [finish(start("cipher_bench", int(plain["wire_bytes"]))) for _ in range(CIPHER_RUNS)]
    encrypted = measure("tcp", "--tls-dir", folder, "--encrypt=tcp")
    assert encrypted["wire_bytes"] == plain["wire_bytes"]
    return plain["wire_bytes"], plain["seconds"], statistics.median(cipher), encrypted["seconds"]


def bench_encryption(targets):
    """A shared machine's speed drifts, so the three measurements take turns."""
    print(f"{ROUTES['tcp']}, with --encrypt none and tcp", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        certs(folder)
        rounds = [measure_round(folder) for _ in range(ROUNDS)]
    size, plain, cipher, encrypted = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"  {size / 1e9:.2f} GB: a step takes {plain:.3f} s in clear, {encrypted:.3f} s encrypted"
    )
    print(f"  OpenSSL alone seals and opens them in {cipher:.3f} s: AES-128-GCM, on every core")
    targets.at_most("against the clear step plus that", encrypted / (plain + cipher), 1.2)
