"""Keeps the ranks of a replica in step (WHOLE)."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from rdmad._errors import AbortedError

T = TypeVar("T")


def agree(groups: Sequence[Any], step: Callable[[], T]) -> list[T]:
    """Every rank takes a step. Returns each one's result, or raises on all if one has failed."""
    failure: Exception | None = None
    outcomes: list[tuple[Any, str | None]]
    try:
        outcomes = [(step(), None)]
    except Exception as error:
        failure, outcomes = error, [(None, f"{type(error).__name__}: {error}")]
    for group in groups:
        if (size := torch.distributed.get_world_size(group)) > 1:
            gathered: list[Any] = [None] * size
            torch.distributed.all_gather_object(gathered, outcomes, group=group)
            outcomes = [outcome for some in gathered for outcome in some]
    if failure is not None:
        raise failure
    if errors := [error for _, error in outcomes if error is not None]:
        raise AbortedError(f"another rank of this replica failed: {errors[0]}")
    return [result for result, _ in outcomes]
