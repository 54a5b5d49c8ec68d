"""What tells this job, and this life of it, from any other (CURRENT)."""

import sys
import uuid
import weakref
from typing import Any

_KEY = "rdmad/job"
_by_group: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def job_id(world_size: int) -> str:
    """An ID that the ranks of torch.distributed share, or empty if they cannot be all who push.

    The first rank to ask leaves it in their store, so no rank waits for another.
    """
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return ""
    if dist.get_world_size() < world_size or dist.get_backend() in ("mpi", "fake"):  # No store.
        return ""
    if (group := dist.group.WORLD) not in _by_group:
        store = dist.distributed_c10d._get_default_store()
        _by_group[group] = store.compare_set(_KEY, "", uuid.uuid4().hex).decode()
    return _by_group[group]


def is_failure(error: BaseException | None) -> bool:
    """Whether a trainer that leaves its block by this has died."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def is_ending_in_failure() -> bool:
    """Whether an exception has ended the program. At a prompt, none does."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
