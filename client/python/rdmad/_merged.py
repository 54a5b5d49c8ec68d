"""Refuses layers whose adapters are merged into their weights (CURRENT).

A dict's names do not show merging, so this module finds the layers that own the dict's memory.
"""

import gc
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from rdmad import _heap, _holders
from rdmad._errors import InvalidArgumentError

_BASE = "base_layer."
_LORA = "lora_"
_COMPARED = (f"{_BASE}weight", f"{_LORA}A")  # PEFT's base weight, and loralib's adapter.

_layers = _heap.ModuleSet()
_layers_by_storage: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]" = (
    weakref.WeakKeyDictionary()
)


def is_merged(module: Any) -> bool:
    state = vars(module)
    return bool(state.get("merged_adapters")) or (state.get("merged") is True and _is_layer(module))


def refusal(layer: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the layer {layer!r} has its adapters merged into its weight, so one side would apply "
        "them twice or not at all; unmerge it first, as PEFT's unmerge_adapter() and loralib's "
        "train() do, or use a plain model, such as merge_and_unload() returns"
    )


def check_destination(tensors: Mapping[str, Any]) -> None:
    watch = MergeWatch(is_reader=True)
    for name, value in tensors.items():
        if isinstance(name, str):  # Intake refuses other keys.
            watch.add(name, value)
    watch.check()


def adapted_names(tensors: Mapping[str, Any]) -> list[str]:
    """The names that may belong to a layer that can merge."""
    return [name for name in tensors if _BASE in name or _LORA in name]


def check_adapted(tensors: Mapping[str, Any], names: list[str]) -> None:
    """Like `check_destination`, but quick: it starts with only `names`, from `adapted_names`."""
    watch = MergeWatch(is_reader=True)
    for name in names:
        watch.add(name, tensors[name])
    if watch.has_merged():
        check_destination(tensors)


class MergeWatch:
    """Checks one call's tensors for merged layers, and keeps no tensor.

    Add each tensor before any ShardList has it, which would change its reference count.
    """

    def __init__(self, *, is_reader: bool) -> None:
        self._is_reader = is_reader
        self._has_compared = False
        self._names: list[str] = []
        # By each merged layer's prefix: `_BASE` or `_LORA`, and its storages unless they are
        # copies.
        self._merged: dict[str, tuple[str, list[Any]]] = {}
        self._has_indexed = False
        self._has_searched = False

    def add(self, name: str, value: Any) -> None:
        self._names.append(name)
        word = _BASE if _BASE in name else _LORA if _LORA in name else None
        if word is None:
            return
        merged = [s for s in _holders.storages_of(value) if self._is_merged(name, value, s)]
        if merged or (not self._is_reader and self._is_copy_of_merged(name, value)):
            self._merged.setdefault(name.partition(word)[0], (word, []))[1].extend(merged)

    def has_merged(self) -> bool:
        return bool(self._merged)

    def check(self) -> None:
        """Raises for a merged layer, unless the call has only its base, or pushes only adapters."""
        for prefix, (word, storages) in self._merged.items():
            names = [name for name in self._names if name.startswith(prefix)]
            in_base = {name.startswith(prefix + word) == (word is _BASE) for name in names}
            if False in in_base and (self._is_reader or True in in_base):
                self._search()  # A newer layer may have taken over the weight.
                if not storages or any(map(_all_merged, storages)):
                    raise refusal(prefix[:-1])

    def _is_merged(self, name: str, value: Any, storage: Any) -> bool:
        if not _layers_of(storage):
            if not self._has_indexed and not _is_a_copy(name, value):
                self._index()
            if not _layers_of(storage) and _heap.may_search(name) and not _is_a_copy(name, value):
                self._search()
                if not _layers_of(storage):
                    _heap.note_fruitless(name)
        return _all_merged(storage)

    def _is_copy_of_merged(self, name: str, value: Any) -> bool:
        """Whether `value` is a copy, as from `.cpu()` or a cast, of a merged layer's tensor.

        A model's layers are merged together, so only one tensor of a call is compared.
        """
        key = next(filter(name.endswith, _COMPARED), None)
        if self._has_compared or key is None or not _is_plain(value):
            return False
        self._has_compared = True
        if any(map(_layers_of, _holders.storages_of(value))):
            return False
        if _heap.may_search(name):
            self._search()
            _heap.note_fruitless(name)
        verdicts = _verdicts_of_equals(key, value)
        if len(verdicts) > 1:
            gc.collect()  # The layer that is not merged may be garbage.
            verdicts = _verdicts_of_equals(key, value)
        return verdicts == {True}

    def _search(self) -> None:
        if not self._has_searched:
            self._has_searched = True
            _layers.update(filter(_is_layer, _heap.live_modules()))
            self._index()

    def _index(self) -> None:
        global _layers_by_storage
        self._has_indexed = True
        found: dict[Any, list[weakref.ref[Any]]] = {}
        for layer in _layers.live():
            for parameter in layer.parameters():
                for storage in _holders.storages_of(parameter):
                    found.setdefault(storage, []).append(weakref.ref(layer))
        _layers_by_storage = weakref.WeakKeyDictionary(found)


def _is_layer(module: Any) -> bool:
    """Whether the module can merge adapters, as PEFT's, loralib's and LitGPT's layers can."""
    state = vars(module)
    if "merged" not in state:
        return "merged_adapters" in state
    return any(key.startswith(_LORA) for key in (*state["_parameters"], *state["_modules"]))


def _verdicts_of_equals(key: str, value: Any) -> set[bool]:
    """Returns `is_merged` of each layer whose parameter `key` equals `value`."""
    return {
        is_merged(layer)
        for layer in _layers.live()
        for path, own in layer.named_parameters()
        if path == key
        and _is_plain(own)
        and own.shape == value.shape
        and value.equal(own.data.to(value))
    }


def _layers_of(storage: Any) -> list[Any]:
    return [layer for ref in _layers_by_storage.get(storage, ()) if (layer := ref()) is not None]


def _all_merged(storage: Any) -> bool:
    layers = _layers_of(storage)
    return bool(layers) and all(map(is_merged, layers))


def _is_plain(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout is torch.strided and not value.is_meta and value.numel() > 0


def _is_a_copy(name: str, value: Any) -> bool:
    memories = _holders.survey({name: value}).values()
    return not any(memory.is_parameter or memory.other_users() for memory in memories)
