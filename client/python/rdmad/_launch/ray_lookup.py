"""How a Ray worker, or a process that it has started, finds its node's daemon.

Ray fixes its workers' environment in ray.init(), so RDMAD_SOCKET cannot tell them. Instead, the
socket's path follows from the Ray job and the node's raylet.
"""

import os
import sys
from pathlib import Path
from typing import Any

from rdmad._launch import folders
from rdmad._launch.folders import SOCKET_VARIABLE

JOB_VARIABLE = "RDMAD_RAY_JOB"  # The ID of the Ray job that called start_job.
NAMESPACE = "rdmad"  # Of the coordinator, which is a named actor.

_RAYLET_VARIABLE = "RAY_RAYLET_PID"
_NO_JOB = "ffffffff"


def connected_ray() -> Any:
    """The module `ray` if this process is a driver or a worker, and otherwise None."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return sys.modules["ray"] if is_initialized and is_initialized() else None


def name_job_for_children() -> None:
    """A worker that Ray started ahead of any job has no job's ID for its children to inherit."""
    ray = connected_ray() if os.environ.get("RAY_JOB_ID") == _NO_JOB else None
    if ray and (job := ray.get_runtime_context().get_job_id()) != _NO_JOB:
        os.environ.setdefault(JOB_VARIABLE, job)


def folder_here(job: str) -> Path:
    """The job's folder on the node of this worker."""
    return folders.folder_for("ray", job, raylet_pid())


def raylet_pid() -> int:
    return int(os.environ[_RAYLET_VARIABLE])


def find_socket() -> str | None:
    """The socket of this Ray job's daemon, or None if the usual rules for a socket apply."""
    if os.environ.get(SOCKET_VARIABLE) or _RAYLET_VARIABLE not in os.environ:
        return None
    name_job_for_children()
    job = os.environ.get(JOB_VARIABLE) or os.environ.get("RAY_JOB_ID") or _NO_JOB
    folder = folder_here(job)
    if not folders.is_ready(folder) and (ray := connected_ray()):
        try:
            coordinator = ray.get_actor(job, namespace=NAMESPACE)
        except ValueError:  # This job has no daemons of its own.
            return None
        # This node has joined the cluster a moment ago.
        from rdmad._launch.ray_job import call

        call(coordinator.cover.remote(ray.get_runtime_context().get_node_id()))
    return str(folder / folders.SOCKET) if folders.is_ready(folder) else None
