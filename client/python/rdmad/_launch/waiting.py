"""The two ways in which a supervisor waits."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

_INTERVAL_SECONDS = 0.05


async def until(condition: Callable[[], object], deadline: float = float("inf")) -> bool:
    """Returns whether the condition became true before the deadline, a `time.monotonic()`."""
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_INTERVAL_SECONDS)
    return True


async def first_of(*awaitables: Awaitable[Any]) -> Any:
    """Returns the result of whichever ends first, and cancels the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
