"""Which ranks put a value between them."""

import contextlib
import enum
import functools
import json
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from rdmad._errors import FailedPreconditionError


class RankRole(str, enum.Enum):
    PUBLISHER = "publisher"
    REQUESTER = "requester"


def world() -> tuple[int, int]:
    """This process's rank and the number of ranks. Without torch.distributed, it is alone."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def mesh_ranks(values: Iterable[Any]) -> list[int]:
    """Those of the DTensors' meshes, or else only this one."""
    meshes = {value.device_mesh for value in values if isinstance(value, DTensor)}
    return sorted(
        {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()} or {world()[0]}
    )


def refuse_stages(model: str, ranks: list[int], names: Iterable[str]) -> None:
    """Refuses a state dict that would replace what other ranks of the job put under other names.

    Those are pipeline stages, and readers would get only the last to arrive (CURRENT). Stages put
    at the same moment, so the first leaves its claim in torch.distributed's store, atomically.
    """
    if len(ranks) == world()[1]:
        return
    ours = set(names)
    claim = json.dumps([ranks, sorted(ours)])
    their_ranks, their_names = json.loads(_first_claim(dist.group.WORLD, model, claim))
    theirs = set(their_names)
    if their_ranks != ranks and ours - theirs and theirs - ours:
        raise FailedPreconditionError(
            f"ranks {their_ranks} of this job put {min(theirs - ours)!r} under this key, and this "
            f"put by ranks {ranks} would drop it. If they are pipeline stages, call "
            "client(role=RankRole.PUBLISHER) on every rank first. Otherwise use another key"
        )


@functools.lru_cache(maxsize=16)
def _first_claim(group: Any, model: str, claim: str) -> str:
    # A rank that puts alone may outlive the store's host, and so any other stage.
    with contextlib.suppress(dist.DistError):
        return str(group.get_group_store().compare_set(f"rdmad/{model}", "", claim).decode())
    return claim
