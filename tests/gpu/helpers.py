"""What the doubles show of GPU memory and work."""

import re
from pathlib import Path

from tests.doubles.hosts import Gpu


def gpu_node(lab, name, *flags, nics=(), gpus=None, **facts):
    return lab.node(name, list(nics), *flags, gpus=gpus or [Gpu()], **facts)


def gpu_pair(lab, nics, *flags, gpu=None, **facts):
    return lab.pair(nics, *flags, gpus=[gpu or Gpu()], **facts)


def allocations(process):
    """The GPU allocations that a process keeps alive, by inode."""
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    return set(re.findall(r"(\d+) +/memfd:gpu-", maps))


def contexts(daemon):
    """The GPUs on which the daemon has a context."""
    live = set()
    for event, gpu, pid in daemon.host.log("context"):
        if int(pid) == daemon.process.pid:
            (live.add if event == "made" else live.remove)(int(gpu))
    return live


def launches(host, process):
    """Each one's count of copies, and whether it hashed."""
    return [(int(n), kind) for pid, n, kind in host.log("launch") if int(pid) == process.pid]


def waits(host, process):
    """Whether each of its waits for a stream was "sleeping" or "spinning"."""
    return [kind for pid, kind in host.log("wait") if int(pid) == process.pid]


def total(host, word):
    return sum(host.bytes_read(word).values())


def rungs(daemon, gpu=0):
    return {path["port"]: path for path in daemon.ctl("doctor")["cuda"]["gpus"][gpu]["paths"]}


def sync(trainer, server, step=1):
    """Returns the pull's report, once every byte has been compared."""
    trainer.push(step)
    return server.pull(step)
