"""LoRA adapters whose path is rdmad://MODEL/VERSION, in a worker."""

import copy
import functools
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch

from rdmad._checkpoint import ADAPTER_CONFIG
from rdmad._errors import FailedPreconditionError, InvalidArgumentError
from rdmad._serving.checks import listed
from rdmad._serving.connection import Connection
from rdmad._serving.lora import Adapter, fetch_adapter
from rdmad._serving.ranks import agree
from rdmad.vllm._lora_fit import check_config, check_shapes
from rdmad.vllm._lora_path import is_ours, parse_path
from rdmad.vllm._model import replica_groups
from rdmad.vllm._wrapping import attached


class _Folder:
    """An adapter as a folder, so that all of vLLM's checks apply. The tensors stay in memory."""

    def __init__(self, adapter: Adapter) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rdmad-lora-")
        path = Path(self._folder.name)
        descriptor = os.memfd_create("rdmad-lora")
        weakref.finalize(self, os.close, descriptor)
        memory = Path(f"/proc/self/fd/{descriptor}")
        memory.write_bytes(safetensors.torch.save(adapter.tensors))
        (path / "adapter_model.safetensors").symlink_to(memory)
        (path / ADAPTER_CONFIG).write_text(json.dumps(adapter.config))

    def in_place_of(self, lora_request: Any) -> Any:
        local = copy.copy(lora_request)
        local.lora_path = self._folder.name
        return local


class Adapters:
    """Holds each adapter until the core drops it, since vLLM reloads those its cache evicts."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._cache = manager, manager._adapter_manager
        self._connection = Connection()
        self._held: dict[int, _Folder] = {}

    def add(self, lora_request: Any) -> None:
        """Swaps the adapter in on every rank, or leaves each with its old one (WHOLE)."""
        number, what, groups = lora_request.lora_int_id, lora_request.lora_path, replica_groups()
        with fetch_adapter(self._connection.client, parse_path(what), groups) as adapter:
            check_config(what, adapter.config)

            @functools.cache
            def load() -> tuple[_Folder, Any]:
                folder = _Folder(adapter)
                return folder, self._manager._load_adapter(folder.in_place_of(lora_request))

            unused = agree(groups, lambda: check_shapes(what, load()[1], self._cache))
            if strays := set.intersection(*unused):
                raise InvalidArgumentError(
                    f"{what} adapts {listed(sorted(strays))}, which this server would leave as "
                    "they are; push PEFT's names for this model, and see that its LoRA flags "
                    "cover those layers"
                )
            folder, lora = load()
            self._swap(lora, groups)
            self._held[number] = folder

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            del self._held[number]

    def localise(self, lora_request: Any) -> Any:
        """Finds the adapter by number, so that an older request cannot undo a swap (CURRENT)."""
        if lora_request.lora_int_id not in self._held:
            raise FailedPreconditionError(
                f"a worker cannot load {lora_request.lora_path} alone; call the engine's add_lora"
            )
        return self._held[lora_request.lora_int_id].in_place_of(lora_request)

    def _swap(self, lora: Any, groups: list[Any]) -> None:
        cache, loaded = self._cache, self._cache._registered_adapters
        earlier, is_pinned = cache.get_adapter(lora.id), lora.id in loaded.pinned_items

        def swap() -> None:
            cache.remove_adapter(lora.id)
            if len(cache) >= cache.capacity:
                cache.remove_oldest_adapter()
            cache.add_adapter(lora)
            cache.activate_adapter(lora.id)

        try:
            agree(groups, swap)
        except Exception:
            cache.remove_adapter(lora.id)
            if earlier is not None:
                loaded[lora.id] = earlier  # add_adapter would pack and slice it a second time.
                cache.activate_adapter(lora.id)
            raise
        finally:
            cache._last_mapping = None  # Before 0.36, vLLM does not see that a slot has changed.
            if is_pinned:
                cache.pin_adapter(lora.id)


def load_adapter(load_folder: Callable[[Any], Any], manager: Any, lora_request: Any) -> Any:
    """Replaces the `_load_adapter` of vLLM's manager."""
    if is_ours(lora_request.lora_path):
        lora_request = attached(Adapters, manager).localise(lora_request)
    return load_folder(lora_request)
