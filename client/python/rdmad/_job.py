"""Identifies this job, and decides whether it has died (CURRENT)."""

import atexit
import contextlib
import sys
import threading
import uuid
import weakref
from typing import Any

from rdmad import _core
from rdmad._errors import UnavailableError

_KEY = "rdmad/job"
# A store answers within milliseconds. If its host is stuck, torch would wait for many minutes.
_PATIENCE_OF_ONE_RANK_SECONDS = 2.0
_by_group: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def job_id(world_size: int) -> str:
    """Returns an ID that torch.distributed's ranks share, or "" if they are fewer than the push's.

    The first rank to ask puts the ID in torch.distributed's store, so no rank waits for another.
    With a `world_size` of 1, the result is "" if the store does not answer. The ID may survive a
    restart, as the store may.
    """
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return ""
    if dist.get_world_size() < world_size or dist.get_backend() in ("mpi", "fake"):  # No store.
        return ""
    group, store = dist.group.WORLD, dist.distributed_c10d._get_default_store()
    if world_size == 1 and group not in _by_group:
        _by_group[group] = _ask_briefly(store)
    elif world_size > 1 and not _by_group.get(group):
        _by_group[group] = _ask(store)
    return _by_group[group]


def _ask(store: Any) -> str:
    try:
        return str(store.compare_set(_KEY, "", uuid.uuid4().hex).decode())
    except RuntimeError as error:
        raise UnavailableError(
            "the ranks cannot agree on their job's ID, because torch.distributed's store does not "
            f"answer ({error}); keep the process that hosts it, usually rank 0, running"
        ) from error


def _ask_briefly(store: Any) -> str:
    answer = ""

    def ask() -> None:
        nonlocal answer
        with contextlib.suppress(UnavailableError):
            answer = _ask(store)

    thread = threading.Thread(target=ask, name="rdmad-job", daemon=True)
    thread.start()
    thread.join(_PATIENCE_OF_ONE_RANK_SECONDS)
    return answer


def is_failure(error: BaseException | None) -> bool:
    """Whether a trainer that leaves its `with` block by this exception counts as having died."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def is_ending_in_failure() -> bool:
    """Whether an uncaught exception is ending the program. Never true in an interactive session."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


@atexit.register
def _tell_of_exit() -> None:
    """Reports the exit for a trainer that connects for each push, and may have no client left."""
    _core.dismiss_keepers(is_ending_in_failure())
