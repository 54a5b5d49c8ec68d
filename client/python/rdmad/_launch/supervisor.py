"""The process that owns one node's daemon. `member.py` starts it."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import traceback

from rdmad._launch import messages
from rdmad._launch.follower import Follower
from rdmad._launch.leader import Leader
from rdmad._launch.messages import LEADER, Spec
from rdmad._launch.node import Node
from rdmad._launch.ranks import Ranks
from rdmad._launch.role import Role
from rdmad._launch.waiting import first_of

# Slurm sends these to every process of a step, to warn the program. The daemon inherits this.
_IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    """Takes the ranks' listening socket as a descriptor, and the Spec on standard input."""
    listener = socket.socket(fileno=int(sys.argv[1]))
    spec = Spec(**json.load(sys.stdin))
    if os.fork():  # Ray and the engines kill their own children, which would skip the clean-up.
        os._exit(0)
    for number in _IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # A launcher may have bound the first rank to its own cores.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    asyncio.run(_supervise(spec, listener))


async def _supervise(spec: Spec, listener: socket.socket) -> None:
    node, ranks = Node(spec), Ranks(spec.ranks)
    role = (Role if spec.nodes == 1 else Leader if spec.node == LEADER else Follower)(
        spec, node, ranks
    )
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    try:
        await ranks.listen(listener)
        await first_of(_run(spec, role, node, ranks), ranks.launchers_gone(), terminated.wait())
        if not terminated.is_set():
            await role.close()
    except Exception:
        traceback.print_exc()
    finally:
        node.close()
        # Only now do the connections close, so whoever waits on one finds nothing left.
        os._exit(0)


async def _run(spec: Spec, role: Role, node: Node, ranks: Ranks) -> None:
    started = asyncio.ensure_future(role.start())
    await first_of(asyncio.shield(started), ranks.all_gone.wait())
    if not started.done():
        return
    ranks.tell({messages.OUTCOME: started.result(), messages.FOLDER: spec.folder})
    if started.result():
        return
    log = asyncio.ensure_future(node.relay_log())
    if spec.nodes is None and spec.node != LEADER:  # Its only rank was a Ray task, which returns.
        await role.job_over()
    else:
        await first_of(role.job_over(), ranks.all_gone.wait())
    log.cancel()
