"""`rdmad.start_job()`."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from rdmad._arguments import DEFAULT_TIMEOUT
from rdmad._daemon import restore_socket_variable
from rdmad._errors import FailedPreconditionError, UsageWarning
from rdmad._launch import folders, launchers, rank_job, ray_lookup
from rdmad._launch.folders import SOCKET_VARIABLE
from rdmad._launch.options import Options

_Function = TypeVar("_Function", bound=Callable[..., Any])


def start_job(*, timeout: float | None = DEFAULT_TIMEOUT, **settings: object) -> "Job":
    """Runs a daemon on each node of this job, for the length of a `with` block or a function.

        with rdmad.start_job(), rdmad.connect() as client:
            client.push("policy", model, version=step)

    Under torchrun or srun, every rank calls it. Under Ray, the driver calls it after `ray.init()`.
    With no launcher, it starts one daemon. The daemons get TLS certificates of their own and join
    each other. `rdmad.connect()` then reaches the daemon on its own node.

    A rank that reaches the end of the block waits there for all the others, since they may still
    need its node's weights. A rank that leaves by an exception does not wait.

    Args:
        timeout: How many seconds to wait for the other ranks and nodes to start.
        settings: The daemon's flags, with underscores, as in `host_memory="200GiB"`. The daemons
            also take variables such as RDMAD_HOST_MEMORY.
    """
    return Job(Options.read(timeout, settings))


class Job(contextlib.ContextDecorator):
    """What `start_job` returns.

    Nothing starts until its block does, because only a block can tell whether the rank has failed:
    a handler at exit cannot see `sys.exit(1)`, and would wait for ranks that wait for this one.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._is_used = False
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def __call__(self, function: _Function) -> _Function:
        self._is_used = True
        return super().__call__(function)

    def __enter__(self) -> None:
        self._is_used = True
        block = _run(self._options)
        block.__enter__()
        self._blocks.append(block)

    def __exit__(self, *exception: Any) -> None:
        self._blocks.pop().__exit__(*exception)

    def __del__(self) -> None:
        if not self._is_used:
            advice = "start_job() has started nothing; write `with rdmad.start_job():`"
            warnings.warn(advice, UsageWarning, stacklevel=2)


def is_inside_job() -> bool:
    """Whether an outer block or `rdmad-job` has started this job's daemons already."""
    socket = os.environ.get(SOCKET_VARIABLE) or ray_lookup.find_socket()
    return socket is not None and folders.is_ready(Path(socket).parent)


def is_meant_for_ray() -> bool:
    """Whether this program is to be the driver of a Ray cluster that is running already."""
    return bool(os.environ.get("RAY_ADDRESS")) and not launchers.has_other_ranks()


@contextlib.contextmanager
def _run(options: Options) -> Iterator[None]:
    if is_inside_job():
        if options.settings:
            advice = (
                f"this job's daemons are running already, so {sorted(options.settings)} have no "
                "effect; give settings where the daemons are started"
            )
            warnings.warn(advice, UsageWarning, stacklevel=4)
        yield
        return
    with _choose_way()(options) as folder:
        earlier = os.environ.get(SOCKET_VARIABLE)
        os.environ[SOCKET_VARIABLE] = str(folder / folders.SOCKET)
        try:
            yield
        finally:
            restore_socket_variable(earlier)


def _choose_way() -> Callable[[Options], contextlib.AbstractContextManager[Path]]:
    if ray_lookup.connected_ray() and not launchers.has_other_ranks():
        from rdmad._launch import ray_job

        return ray_job.run
    if is_meant_for_ray():
        raise FailedPreconditionError(
            "RAY_ADDRESS is set, but this process has not connected to Ray; call ray.init() before "
            "start_job(), or unset the variable for a daemon on this node alone"
        )
    return rank_job.run
