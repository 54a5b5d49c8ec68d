"""The core's record of which of rdmad's LoRA adapters its workers hold."""

from typing import Any, NamedTuple

from rdmad._errors import FailedPreconditionError
from rdmad.vllm import _calls
from rdmad.vllm._lora_path import parse_path
from rdmad.vllm._pauses import Pauses


class _Entry(NamedTuple):
    lora_request: Any
    earlier_path: str | None  # Requests that were in flight at the swap still name this path.


class Roster:
    """Loads adapters before requests need them, since a failed fetch in a step would kill vLLM."""

    def __init__(self, core: Any, pauses: Pauses) -> None:
        self._core, self._pauses = core, pauses
        self._entries: dict[int, _Entry] = {}
        self._held: dict[int, None] = {}  # The least recently used comes first.

    def add(self, lora_request: Any) -> Any:
        """Adds or swaps an adapter. Returns True, or a future of True."""
        if self._core.vllm_config.lora_config is None:
            raise FailedPreconditionError(
                "this server takes no adapters; start it with --enable-lora"
            )
        if self._is_swap(lora_request):
            request = parse_path(lora_request.lora_path)
            return self._pauses.around(request, lambda: self._enter(lora_request))
        return self._enter(lora_request)

    def admit(self, lora_request: Any) -> None:
        """Makes sure that the workers hold a new request's adapter, or raises."""
        number, path = lora_request.lora_int_id, lora_request.lora_path
        entry = self._entries.get(number)
        if entry is not None and path in (entry.lora_request.lora_path, entry.earlier_path):
            if number in self._held:
                self._touch(number)
            else:
                self._load(entry.lora_request)
        elif self._is_swap(lora_request):
            raise FailedPreconditionError(
                f"a request names {path}, but another adapter has its name or its number; swap "
                "them with add_lora first"
            )
        else:
            self._enter(lora_request)

    def _is_swap(self, lora_request: Any) -> bool:
        """Whether the name or number is in use.

        Prefixes are cached by name, so a new one is safe.
        """
        names = (entry.lora_request.lora_name for entry in self._entries.values())
        number = lora_request.lora_int_id
        is_known = number in self._entries or lora_request.lora_name in names
        return is_known or number in self._core.list_loras()

    def _enter(self, lora_request: Any) -> bool:
        self._load(lora_request)
        earlier = self._entries.get(lora_request.lora_int_id)
        earlier_path = earlier and earlier.lora_request.lora_path
        self._entries[lora_request.lora_int_id] = _Entry(lora_request, earlier_path)
        return True

    def _load(self, lora_request: Any) -> None:
        self._pauses.check_awake()
        _calls.on_workers(self._core.model_executor, _calls.add_lora, lora_request)
        self._touch(lora_request.lora_int_id)
        self._trim()

    def _touch(self, number: int) -> None:
        self._held[number] = self._held.pop(number, None)

    def _trim(self) -> None:
        """Drops old adapters. Keeps twice as many as vLLM's cache, and any that a request needs."""
        requests = self._core.scheduler.requests.values()
        needed = {request.lora_request.lora_int_id for request in requests if request.lora_request}
        oldest = list(self._held)[: -2 * self._core.vllm_config.lora_config.max_cpu_loras]
        if spare := [number for number in oldest if number not in needed]:
            _calls.on_workers(self._core.model_executor, _calls.drop_loras, spare)
            for number in spare:
                del self._held[number]
