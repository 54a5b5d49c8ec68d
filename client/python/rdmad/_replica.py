"""Keeps the ranks of a sharded module on one version (CURRENT).

Each rank computes with the others' shards, so ranks that each took the newest would mix versions.
"""

import hashlib
import sys
from typing import Any, NamedTuple

from rdmad import _job
from rdmad._arguments import optional_text, whole_number
from rdmad._destination import Destination
from rdmad._errors import FailedPreconditionError, InvalidArgumentError


class Membership(NamedTuple):
    group: str  # Empty for none.
    rank: int
    size: int
    is_sharded: bool = False

    def check_may_poll(self) -> None:
        """Allows only rank 0, because ranks that each polled would switch at different times."""
        if self.is_sharded and self.rank != 0:
            raise FailedPreconditionError(
                f"the module is sharded, so its ranks must switch together, and rank {self.rank} "
                "may not poll; have rank 0 poll and tell the others, which then wait()"
            )


def require_version(into: Destination | None, version: int | None) -> None:
    """Refuses a sharded module with no version.

    Agreeing on the newest would take a collective, which hangs unless every rank calls.
    """
    if version is None and into and len(ranks := into.ranks()) > 1:
        raise InvalidArgumentError(
            f"the module is sharded over {len(ranks)} ranks, and each might find a different "
            "newest version; give them all the same version=, or follow the newest with subscribe"
        )


def membership(into: Destination | None, group: Any, rank: Any, size: Any) -> Membership:
    """Fills in what the caller of `subscribe` left out."""
    group = optional_text("group", group) or ""
    rank = None if rank is None else whole_number("rank", rank)
    size = None if size is None else whole_number("size", size, least=1)
    ranks = into.ranks() if into else []
    if len(ranks) < 2:
        return Membership(group, rank or 0, size or 1)
    if group and rank is not None and size is not None:
        return Membership(group, rank, size, is_sharded=True)
    own = sys.modules["torch.distributed"].get_rank()
    if own in ranks and rank in (None, ranks.index(own)) and size in (None, len(ranks)):
        return Membership(
            group or _name_group(ranks), ranks.index(own), len(ranks), is_sharded=True
        )
    raise InvalidArgumentError(
        f"the module is sharded over the ranks {ranks}, which does not tell rank {own} its place "
        "in the replica that was meant; give all of group=, rank= and size="
    )


def _name_group(ranks: list[int]) -> str:
    """Returns a name that is equal on these ranks, and unique to this replica and job."""
    if not (job := _job.job_id(len(ranks))):
        raise InvalidArgumentError(
            f"the module is sharded over {len(ranks)} ranks, which share no store through which "
            "to name their replica; give them all the same group="
        )
    digest = hashlib.sha256(f"{job} {ranks}".encode()).hexdigest()
    return f"ranks-{ranks[0]}-{ranks[-1]}-{digest[:12]}"
