"""LoRA adapters whose path is rdmad://MODEL/VERSION, in a worker."""

import collections
import copy
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch

from rdmad._serving.engine import Engine
from rdmad._serving.lora import CONFIG_KEY, Adapter, fetch_adapter
from rdmad._serving.ranks import agree
from rdmad._serving.updater import Updater
from rdmad.vllm._lora_path import is_ours, parse_path
from rdmad.vllm._model import replica_groups

_KEY = "_rdmad"


class _Folder:
    """An adapter as vLLM reads one, so that all of its checks apply. The tensors stay in memory."""

    def __init__(self, adapter: Adapter) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rdmad-lora-")
        self.path = Path(self._folder.name)
        descriptor = os.memfd_create("rdmad-lora")
        weakref.finalize(self, os.close, descriptor)
        memory = Path(f"/proc/self/fd/{descriptor}")
        memory.write_bytes(safetensors.torch.save(adapter.tensors))
        (self.path / "adapter_model.safetensors").symlink_to(memory)
        (self.path / CONFIG_KEY).write_text(json.dumps(adapter.config))


class Adapters:
    """Keeps the last that were added, since vLLM loads one again after its cache has dropped it."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._updater = Updater(Engine(None, *replica_groups()))
        self._held: collections.OrderedDict[int, tuple[Any, _Folder]] = collections.OrderedDict()

    @staticmethod
    def of(manager: Any) -> "Adapters":
        if _KEY not in vars(manager):
            vars(manager)[_KEY] = Adapters(manager)
        adapters: Adapters = vars(manager)[_KEY]
        return adapters

    def add(self, lora_request: Any) -> bool:
        """Every rank swaps it in, or each is left with the one that it had (WHOLE)."""
        number, groups = lora_request.lora_int_id, self._updater.engine.groups
        lora_request = copy.copy(lora_request)
        lora_request.load_inplace = True  # Or vLLM would keep what it has under that number.
        with fetch_adapter(self._updater, parse_path(lora_request.lora_path)) as adapter:
            earlier = self._held.pop(number, None)

            def swap() -> None:
                self._held[number] = lora_request, _Folder(adapter)
                self._manager.add_adapter(lora_request)

            try:
                agree(groups, swap)
            except Exception:
                self._held.pop(number, None)
                self._manager.remove_adapter(number)
                if earlier is not None:
                    self._held[number] = earlier
                    self._manager.add_adapter(earlier[0])
                raise
        while len(self._held) > 2 * self._manager._adapter_manager.capacity:
            self._held.popitem(last=False)
        return True

    def load(self, lora_request: Any, load_folder: Callable[[Any], Any]) -> Any:
        held = self._held.get(lora_request.lora_int_id)
        if held is not None and held[0].lora_path == lora_request.lora_path:
            return load_folder(_with_path(lora_request, held[1]))
        # In the middle of a step, pipeline stages cannot wait for each other.
        request = parse_path(lora_request.lora_path)
        with fetch_adapter(self._updater, request, alone=True) as adapter:
            folder = _Folder(adapter)
            return load_folder(_with_path(lora_request, folder))


def load_adapter(load_folder: Callable[[Any], Any], manager: Any, lora_request: Any) -> Any:
    """In place of the `_load_adapter` of vLLM's manager."""
    if is_ours(lora_request.lora_path):
        return Adapters.of(manager).load(lora_request, load_folder)
    return load_folder(lora_request)


def _with_path(lora_request: Any, folder: _Folder) -> Any:
    local = copy.copy(lora_request)
    local.lora_path = str(folder.path)
    return local
