"""For tests of the store."""

from tools import weights
from tools.cluster import BIN


def stalling_disk(marker):
    """The variables of a daemon whose writes wait for as long as that file exists."""
    return {
        "LD_PRELOAD": str(BIN / "libstalled_disk.so"),
        "STALL_WHILE": str(marker),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }


def step(version, hidden=64):
    return weights.random_transformer(layers=2, hidden=hidden, seed=version)


def push(daemon, version, *flags, hidden=64):
    path = weights.save(daemon.socket.with_name("step.safetensors"), step(version, hidden))
    return daemon.ctl("push", "policy", path, "--version", version, *flags)


def entries(store):
    """The model's folders, less their IDs."""
    return sorted(path.name[:-17] for path in (store / "default/default/policy").iterdir())
