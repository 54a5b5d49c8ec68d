import contextlib
import subprocess
import sys
import textwrap

import pytest
import torch

import rdmad
from tools.cluster import clean_environment


@contextlib.contextmanager
def raises(kind, *phrases):
    assert issubclass(kind, rdmad.Error)
    with pytest.raises(kind) as caught:
        yield
    for phrase in phrases:
        assert phrase in str(caught.value)


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def same(a, b):
    """Bit for bit, for two tensors or two dicts of them."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))


def commit(client, tensors, **options):
    push = client.push("m", tensors, **options)
    push.wait_committed()
    return push.version


def commit_ranks(client, parts, **options):
    pushes = [
        client.push("m", part, rank=rank, world_size=len(parts), **{"version": 1, **options})
        for rank, part in enumerate(parts)
    ]
    for push in pushes:
        push.wait_committed()


def stored_bytes(daemon):
    return daemon.ctl("ls")["versions"][-1]["bytes"]


def start_script(source, daemon=None, python=sys.executable, **variables):
    if daemon:
        variables["RDMAD_SOCKET"] = str(daemon.socket)
    return subprocess.Popen(
        [python, "-u", "-c", textwrap.dedent(source)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=clean_environment(**variables),
    )


def run_script(*arguments, **variables):
    """Runs Python in a process of its own, which must succeed and print no error."""
    with start_script(*arguments, **variables) as process:
        try:
            output, errors = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")
    return output.strip()
