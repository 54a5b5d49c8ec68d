"""Works out this process's place in its job, from the variables that its launcher has set."""

import dataclasses
import itertools
import os
import re
import secrets
import socket
from pathlib import Path

from rdmad._errors import FailedPreconditionError, UnavailableError
from rdmad._launch.boards import FOLDER_VARIABLE, Board, FolderBoard, StoreBoard
from rdmad._launch.folders import name_for

# Launchers that we do not know set these to the number of their processes.
_OTHER_LAUNCHERS_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

# Every rank makes the same calls, so this tells a program's second start_job() from its first.
_calls = itertools.count()

# srun gives every task the same one. Later, a program may move each rank to a folder of its own.
try:
    _first_working_folder = Path.cwd()
except OSError:  # It has been removed.
    _first_working_folder = Path()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """`messages.Spec` describes most of the fields."""

    meeting_point: str  # A name that only the ranks of this node and this job have in common.
    node: int = 0
    nodes: int = 1
    ranks: int = 1
    host: str = ""
    advice: str = ""
    board: Board | None = None
    launcher: int | None = None  # The pid of a process without which the job is over.


def has_other_ranks() -> bool:
    """Whether torchrun or srun has started several copies of this program.

    Ray's workers and submitted drivers inherit the variables of the srun that started Ray, so
    those say nothing about them.
    """
    if "RAY_RAYLET_PID" in os.environ:
        return False
    size = "WORLD_SIZE" if "TORCHELASTIC_RUN_ID" in os.environ else "SLURM_STEP_NUM_TASKS"
    return os.environ.get(size, "1") != "1"


def find_place(timeout: float) -> Place:
    # torchrun comes first, because under `srun torchrun` its processes are the ranks.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _under_torchrun(next(_calls), timeout)
    if "SLURM_STEP_NUM_NODES" in os.environ:  # srun sets it. A batch script does not have it.
        return _under_srun(next(_calls))
    for name in _OTHER_LAUNCHERS_SIZES:
        if os.environ.get(name, "1") != "1":
            raise FailedPreconditionError(
                f"{name} is {os.environ[name]!r}, but neither torchrun nor srun started this "
                "process, so its ranks cannot find each other; use one of those, or run the "
                "launcher itself under rdmad-job"
            )
    return Place(meeting_point=name_for(secrets.token_hex()))


def _under_torchrun(call: int, timeout: float) -> Place:
    host, port = _variable("MASTER_ADDR"), _number("MASTER_PORT")
    node, nodes = _number("GROUP_RANK"), _number("GROUP_WORLD_SIZE")
    # The nodes' counts of restarts can differ, so that count is no part of the board's keys.
    board = StoreBoard(host, port, f"rdmad/start_job/{call}", timeout)
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if nodes > 1 and not agent_hosts and _number("RANK") == 0:
        try:
            board.host()
        except RuntimeError as error:
            raise UnavailableError(f"cannot serve {board}: {error}") from error
    attempt = (_variable("TORCHELASTIC_RUN_ID"), _variable("TORCHELASTIC_RESTART_COUNT"))
    return Place(
        meeting_point=name_for("torchrun", host, port, *attempt, node, call),
        node=node,
        nodes=nodes,
        ranks=_number("LOCAL_WORLD_SIZE"),
        host=host,
        advice=f"check that every rank calls start_job() and can reach {host}, or raise timeout=",
        board=board,
        launcher=os.getppid(),
    )


def _under_srun(call: int) -> Place:
    node = _number("SLURM_NODEID")
    restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
    step = f"{_number('SLURM_JOB_ID')}.{_number('SLURM_STEP_ID')}.{restarts}.{call}"
    parent = _first_working_folder / os.environ.get(FOLDER_VARIABLE, "")
    return Place(
        meeting_point=name_for("slurm", step, node),
        node=node,
        nodes=_number("SLURM_STEP_NUM_NODES"),
        ranks=_tasks_on(node),
        host=_slurm_host(),
        advice=(
            f"check that every task calls start_job() and that all nodes share {str(parent)!r}. "
            f"{FOLDER_VARIABLE} names another folder, and timeout= allows more time"
        ),
        board=FolderBoard(parent / f".rdmad-job-{step}"),
    )


def _slurm_host() -> str:
    """Slurm's name for this node, unless that is an alias which only Slurm can resolve."""
    name = _variable("SLURMD_NODENAME")
    try:
        socket.getaddrinfo(name, None)
    except OSError:
        return socket.gethostname()
    return name


def _tasks_on(node: int) -> int:
    """Reads a list such as "8(x3),4", which means 8, 8, 8, 4."""
    listed = _variable("SLURM_STEP_TASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
    if node >= len(counts):
        raise FailedPreconditionError(
            f"SLURM_STEP_TASKS_PER_NODE is {listed!r}, which has no entry for SLURM_NODEID={node}; "
            "start_job() does not support heterogeneous steps"
        )
    return counts[node]


def _variable(name: str) -> str:
    if name not in os.environ:
        raise FailedPreconditionError(
            f"{name} is not set, though the launcher's other variables are; pass them all on"
        )
    return os.environ[name]


def _number(name: str) -> int:
    if not (value := _variable(name)).isdecimal():
        raise FailedPreconditionError(f"{name} is {value!r}, which is not a whole number")
    return int(value)
