"""Subscriptions, which follow a trainer's versions."""

from collections.abc import Callable

from rdmad import _core
from rdmad._arguments import DEFAULT_TIMEOUT, seconds
from rdmad._destination import Destination
from rdmad._replica import Membership
from rdmad._report import PullReport
from rdmad._staged import Staged
from rdmad._threads import Exclusive, in_thread


class Subscription:
    """Makes the daemon stage a model's newest version whenever there is a new one.

    A subscription survives errors and restarts of the daemon. `poll` and `wait` return a `Staged`
    that is ready to install. It closes itself after `install`, unless it is used in a `with` block.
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
        # An update taken from the daemon and not yet returned to the caller. The rest of the group
        # will install it, so it must survive a cancellation, or a warning raised as an error.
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
        """Returns the next version if every rank of the group has staged it, and otherwise None.

        For a sharded module, only the first rank may poll. It must then tell the other ranks to
        call `wait`.
        """
        self._membership.check_may_poll()
        if self._native.busy:  # Another thread is in wait(), and will get the update.
            return None
        if self._offer is None and (native := self._native.call(_core.Subscription.poll)):
            self._hold(native)
        return None if self._offer is None else self._give(self._offer)

    def wait(self, timeout: float | None = DEFAULT_TIMEOUT) -> Staged:
        """Waits for the next version. On a timeout, DeadlineExceededError says what is late."""
        return self._give(self._await_offer(timeout))

    async def wait_async(self, timeout: float | None = DEFAULT_TIMEOUT) -> Staged:
        """The awaitable form of `wait`."""
        return self._give(await in_thread(lambda: self._await_offer(timeout)))

    def close(self) -> None:
        """Ends the subscription. A `wait` in another thread raises FailedPreconditionError."""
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
