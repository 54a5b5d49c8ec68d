"""Decides which ranks put a value together."""

import contextlib
import enum
import functools
import json
import zlib
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from rdmad._errors import FailedPreconditionError
from rdmad._job import job_id


class RankRole(str, enum.Enum):
    PUBLISHER = "publisher"
    REQUESTER = "requester"


def world() -> tuple[int, int]:
    """Returns this process's rank and the world size, or (0, 1) without torch.distributed."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def mesh_ranks(values: Iterable[Any]) -> list[int]:
    """Returns the ranks of the DTensors' meshes, or only this rank if there is no DTensor."""
    meshes = {value.device_mesh for value in values if isinstance(value, DTensor)}
    return sorted(
        {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()} or {world()[0]}
    )


def refuse_stages(model: str, ranks: list[int], names: Iterable[str]) -> None:
    """Refuses a state dict that would replace what other ranks of the job put under other names.

    Such ranks are pipeline stages, and readers would get only the last to arrive (CURRENT). Stages
    put at the same moment, so the first records its claim atomically in torch.distributed's store.
    """
    if len(ranks) == world()[1] or not (job := job_id(len(ranks))):
        return
    digest = zlib.crc32(json.dumps(sorted(names)).encode())
    claim = _first_claim(f"rdmad/{job}/{model}", json.dumps([ranks, digest]))
    their_ranks, their_digest = json.loads(claim)
    if their_ranks != ranks and their_digest != digest:
        raise FailedPreconditionError(
            f"ranks {their_ranks} of this job put other names as {model!r}, which this put by "
            f"ranks {ranks} would drop. If they are pipeline stages, call "
            "client(role=RankRole.PUBLISHER) on every rank first. Otherwise use another key"
        )


@functools.lru_cache(maxsize=16)
def _first_claim(key: str, claim: str) -> str:
    # A lone rank may outlive the store's host, and then no other stage is left either.
    with contextlib.suppress(dist.DistError):
        return str(dist.group.WORLD.get_group_store().compare_set(key, "", claim).decode())
    return claim
