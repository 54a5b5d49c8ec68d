"""Following a trainer."""

from collections.abc import Callable

from rdmad import _core
from rdmad._arguments import DEFAULT_TIMEOUT, seconds
from rdmad._destination import Destination
from rdmad._replica import Membership
from rdmad._report import PullReport
from rdmad._staged import Staged
from rdmad._threads import Exclusive, in_thread


class Subscription:
    """Has the daemon stage each newest version of a model.

    It outlasts errors, and restarts of the daemon. An update that it gives is ready to install, and
    closes when it is installed, unless it is used in a `with`.
    """

    def __init__(
        self,
        native: _core.Subscription,
        into: Destination | None,
        membership: Membership,
        on_arrival: Callable[[PullReport], None],
    ) -> None:
        self._native = Exclusive(native, "subscription")
        self._into = into
        self._membership = membership
        self._on_arrival = on_arrival
        # Taken from the daemon, and not yet given to the caller. The group has taken it too, so it
        # must outlast a cancellation, or a warning that is raised.
        self._offer: Staged | None = None

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Subscription":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def poll(self) -> Staged | None:
        """Returns the next version if every rank of the group has staged one, or else None.

        Of a sharded module's ranks only the first may poll. It then tells the others to `wait`.
        """
        self._membership.check_may_poll()
        if self._native.busy:  # Whoever is waiting will get it.
            return None
        if self._offer is None and (native := self._native.call(_core.Subscription.poll)):
            self._hold(native)
        return None if self._offer is None else self._give(self._offer)

    def wait(self, timeout: float | None = DEFAULT_TIMEOUT) -> Staged:
        """Returns the next version, or raises DeadlineExceededError, which says what is late."""
        return self._give(self._await_offer(timeout))

    async def wait_async(self, timeout: float | None = DEFAULT_TIMEOUT) -> Staged:
        return self._give(await in_thread(lambda: self._await_offer(timeout)))

    def close(self) -> None:
        """Leaves the group. A wait in another thread raises FailedPreconditionError."""
        self._native.close()
        self._offer = None

    def _await_offer(self, timeout: float | None) -> Staged:
        return self._offer or self._hold(
            self._native.call(_core.Subscription.wait, seconds(timeout))
        )

    def _hold(self, native: _core.Staged) -> Staged:
        offer = self._offer = Staged(native, self._into, self._on_arrival, close_after_install=True)
        if self._into:
            self._into.look_ahead()
        return offer

    def _give(self, offer: Staged) -> Staged:
        offer.wait()
        self._offer = None
        return offer
