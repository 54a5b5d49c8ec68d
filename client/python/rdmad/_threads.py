"""Blocking calls, from asyncio and from several threads."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from rdmad import _core, _cuda
from rdmad._errors import Error, FailedPreconditionError

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Awaits `work` in a new thread. If cancelled, ends its wait, and raises once it has stopped.

    So no copy touches the caller's tensors after the cancellation is seen. There is no thread pool,
    because waits that filled a pool could keep out the push that they wait for.
    """
    stop = _core.Stop()
    streams = _cuda.carry_streams()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            with stop, streams:
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    done = asyncio.wrap_future(outcome)
    threading.Thread(target=run, name="rdmad-async", daemon=True).start()
    try:
        await asyncio.wait([done])
    except asyncio.CancelledError:
        stop.set()
        while not done.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        done.exception()  # Otherwise asyncio logs that the exception was never retrieved.
        raise
    return done.result()


def awaitable(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Returns the awaitable form of a blocking method."""

    @functools.wraps(method)
    async def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(lambda: method(self, *args, **kwargs))

    return call


class Exclusive(Generic[T]):
    """Lends an object to one thread at a time. Closing it ends that thread's wait."""

    def __init__(self, value: T, what: str) -> None:
        self._value: T | None = value
        self._what = what
        self._lock = threading.Lock()
        self._user: int | None = None
        self._stop = _core.Stop()
        _exclusives.add(self)

    @property
    def busy(self) -> bool:
        return self._lock.locked()

    def call(self, method: Callable[Concatenate[T, P], S], *args: P.args, **kwargs: P.kwargs) -> S:
        if self._user == threading.get_ident():
            raise FailedPreconditionError(
                f"a signal handler used this {self._what} while it was waiting; let that wait end"
            )
        # No local variable names the object, because a saved traceback would keep its lease.
        with self._lock, self._stop:
            try:
                self._user = threading.get_ident()
                return method(self._open(), *args, **kwargs)
            except Error:
                self._open()  # If close() ended the wait, raise the closed error instead.
                raise
            finally:
                self._user = None

    def close(self) -> None:
        self._value = None
        self._stop.set()

    def closed_error(self) -> FailedPreconditionError:
        return FailedPreconditionError(f"this {self._what} is closed; make another")

    def _open(self) -> T:
        if self._value is None:
            raise self.closed_error() from None
        return self._value


_exclusives: weakref.WeakSet[Exclusive[Any]] = weakref.WeakSet()


def _forget_parents_threads() -> None:
    """Resets the locks in a forked child, so that it gets the fork error instead of a deadlock."""
    for exclusive in _exclusives:
        exclusive._lock, exclusive._user = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_parents_threads)
