"""Jobs: the things that a replica fetches while it generates, and then switches to."""

import abc
import concurrent.futures
import contextlib
import threading
from typing import Any

from sglang.srt.lora.lora_registry import LoRARef

from rdmad._errors import AbortedError
from rdmad._serving.follower import Follower, State
from rdmad._serving.lora import Adapter, fetch_adapter
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, name_version
from rdmad._serving.updater import Updater
from rdmad.sglang._adapters import load_adapter, unload_adapter
from rdmad.sglang._orders import Order


class Job(abc.ABC):
    """The ranks make each call together, and it fails on all of them or on none.

    Attributes:
        writes_weights: Whether the switch affects the requests in flight, and the caches.
    """

    writes_weights = True

    def __init__(self, request: Request) -> None:
        self.request = request

    @abc.abstractmethod
    def advance(self) -> State:
        """Advances staging, without waiting. CURRENT means that the job is over, with no switch."""

    @abc.abstractmethod
    def switch(self) -> int | None:
        """Installs, and returns the version. Returns None after a failure that it has logged."""

    @abc.abstractmethod
    def end(self) -> None:
        """Releases what the job has staged and no longer needs."""


class Update(Job):
    def __init__(self, updater: Updater, order: Order) -> None:
        super().__init__(order)
        self._updater, self._installs, self._waits = updater, order.install, order.wait

    def advance(self) -> State:
        is_ready = self._updater.stage(self.request, wait=False)
        if not self._installs:
            return State.STAGING if self._waits and not is_ready else State.CURRENT
        return State.READY if is_ready else State.STAGING

    def switch(self) -> int:
        return self._updater.install(self.request).version

    def end(self) -> None:
        if self._installs:
            self._updater.cancel()


class Following(Job):
    def __init__(self, follower: Follower) -> None:
        super().__init__(follower.request)
        self._follower = follower

    def advance(self) -> State:
        return self._follower.advance()

    def switch(self) -> int | None:
        report = self._follower.switch()
        return None if report is None else report.version

    def end(self) -> None:
        self._follower.suspend()


class AdapterLoad(Job):
    """Loads a LoRA adapter beside the one that it will replace."""

    writes_weights = False

    def __init__(self, updater: Updater, manager: Any, order: Order, lora_id: str) -> None:
        super().__init__(order)
        self._updater, self._manager = updater, manager
        # Here requests refer to it by ID. Its name only has to differ from the old adapter's.
        name = f"{order.lora}@{lora_id}"
        self._ref = LoRARef(lora_id=lora_id, lora_name=name, lora_path=name, pinned=False)
        self._lease = contextlib.ExitStack()
        self._fetched: concurrent.futures.Future[Adapter] = concurrent.futures.Future()
        threading.Thread(target=self._fetch, name="rdmad-lora", daemon=True).start()

    def advance(self) -> State:
        fetched, groups = self._fetched, self._updater.engine.groups
        found = agree(groups, lambda: fetched.result().served if fetched.done() else None)
        return State.STAGING if None in found else State.READY

    def switch(self) -> int:
        try:
            served, *others = set(agree(self._updater.engine.groups, self._load))
            if others:
                raise AbortedError("the ranks found different newest versions; try again")
        except Exception:
            unload_adapter(self._manager, self._ref)
            raise
        self._lease.close()  # This lists the rank as serving the version.
        return int(served.version)

    def end(self) -> None:
        def drop(_: Any) -> None:
            self._lease.__exit__(AbortedError, AbortedError("it was not loaded"), None)

        self._fetched.add_done_callback(drop)

    def _fetch(self) -> None:
        try:
            fetching = fetch_adapter(self._updater.client, self.request)
            self._fetched.set_result(self._lease.enter_context(fetching))
        except Exception as error:
            self._fetched.set_exception(error)

    def _load(self) -> Any:
        adapter = self._fetched.result()
        what = name_version(self.request.model, adapter.served.version)
        load_adapter(self._manager, self._ref, adapter, what)
        return adapter.served
