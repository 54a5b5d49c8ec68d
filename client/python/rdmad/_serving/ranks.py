"""Keeps the ranks of a replica in step (WHOLE)."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from rdmad._errors import AbortedError

T = TypeVar("T")
_FRAME_BYTES = 1024  # A value whose pickle is larger needs a further round.


def agree(groups: Sequence[Any], step: Callable[[], T]) -> list[T]:
    """Runs `step` on every rank. Returns all their results, or raises on all if any fails."""
    failure: Exception | None = None
    outcomes: list[tuple[Any, str | None]]
    try:
        outcomes = [(step(), None)]
    except Exception as error:
        failure, outcomes = error, [(None, f"{type(error).__name__}: {error}")]
    for group in groups:
        if torch.distributed.get_world_size(group) > 1:
            outcomes = [outcome for some in _gather(outcomes, group) for outcome in some]
    if failure is not None:
        raise failure
    if errors := [error for _, error in outcomes if error is not None]:
        raise AbortedError(f"another rank of this replica failed: {errors[0]}")
    return [result for result, _ in outcomes]


def _gather(value: T, group: Any) -> list[T]:
    """An all-gather of objects that takes one round for small values, where torch's takes two."""
    size, data = torch.distributed.get_world_size(group), pickle.dumps(value)
    frame = bytearray(data if len(data) <= _FRAME_BYTES else b"").ljust(_FRAME_BYTES, b"\0")
    frames = torch.empty(size, _FRAME_BYTES, dtype=torch.uint8, device="cpu")
    torch.distributed.all_gather(list(frames), torch.frombuffer(frame, dtype=torch.uint8), group)
    received = [row.tobytes() for row in frames.numpy()]
    if all(row.startswith(pickle.PROTO) for row in received):
        return list(map(pickle.loads, received))  # Unpickling ignores the padding.
    gathered: list[Any] = [None] * size
    torch.distributed.all_gather_object(gathered, value, group=group)
    return gathered
