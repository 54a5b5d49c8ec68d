"""What a supervisor does on a job's only node. The leader and its followers build on that."""

import time
from collections.abc import Awaitable

from rdmad._errors import AbortedError, DeadlineExceededError, Error, UnavailableError
from rdmad._launch import messages
from rdmad._launch.messages import Spec
from rdmad._launch.node import Node
from rdmad._launch.ranks import Ranks
from rdmad._launch.waiting import until

Failure = list[str] | None  # What `messages.pack` returns, or None for success.


class Role:
    def __init__(self, spec: Spec, node: Node, ranks: Ranks) -> None:
        self._spec = spec
        self._node = node
        self._ranks = ranks
        self._deadline = time.monotonic() + spec.timeout

    async def start(self) -> Failure:
        """Returns once every node's daemon is ready, or with the failure of any node."""
        return await self._with_ranks(await self._attempt(self._start_alone()))

    async def job_over(self) -> None:
        """Returns once no rank on any node needs this node's daemon."""
        await self._ranks.none_working.wait()

    async def close(self) -> None:
        """Runs before the daemon is stopped, however the job has ended."""

    async def _start_alone(self) -> None:
        self._node.claim_folder()
        await self._node.start_daemon()

    async def _attempt(self, step: Awaitable[None]) -> Failure:
        try:
            await step
        except Error as error:
            return self._blame(error)
        except OSError as error:
            return self._blame(UnavailableError(f"cannot start the daemon: {error}"))
        return None

    async def _with_ranks(self, failure: Failure) -> Failure:
        """Waits for this node's ranks even after a failure, so that each hears of it."""
        ranks = self._ranks
        await until(lambda: ranks.all_arrived.is_set() or ranks.one_gone.is_set(), self._deadline)
        if failure:
            return failure
        if ranks.one_gone.is_set():
            return self._blame(AbortedError("a rank ended while the daemons were starting"))
        if not ranks.all_arrived.is_set():
            return self._blame(
                DeadlineExceededError(
                    f"only {ranks.arrived} of its {ranks.expected} ranks called start_job() within "
                    f"{self._spec.timeout:g} s; call it on every rank, or raise timeout="
                )
            )
        return None

    def _blame(self, error: Error) -> Failure:
        return messages.pack(error, f"node {self._spec.name}")
