"""Keys as models. Each put is a version, of which one is kept. All of it blocks."""

import base64
import contextlib
import os
import pickle
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.tensor import DTensor

import rdmad
from rdmad._frameworks import torch_dtype

T = TypeVar("T")

_RUN = "torchstore"  # One label for all, so that nobody is fenced.
_VALUE = "value"
_FILLER = "rdmad/filler"  # A version needs at least one byte.
# Keys of a version's metadata. Values that are not tensors go there, pickled.
_OBJECT = "object"
_STATE_DICT = "state_dict"
# The dtypes of empty tensors. They go as uint8, or the daemon would take them for ZeRO-3's.
_EMPTY = "empty"
_TRIES = 32
_MAX_PAUSE_SECONDS = 0.05
_jitter = random.SystemRandom()  # The ranks of a job often share a seed.

_stores: dict[str, "Store"] = {}
_stores_lock = threading.Lock()


def _forget_parents_stores() -> None:
    """A forked child must connect for itself."""
    global _stores, _stores_lock
    _stores, _stores_lock = {}, threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_stores)


def store_named(name: str) -> "Store":
    with _stores_lock:
        if name not in _stores:
            _stores[name] = Store(name)
        return _stores[name]


def forget(name: str) -> None:
    with _stores_lock:
        _stores.pop(name, None)


class Store:
    def __init__(self, name: str) -> None:
        self._client = rdmad.connect()
        self._prefix = f"{quote(name, safe='')}/key="

    def put(self, key: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._push(key, {_VALUE: value}, {}, None)
        else:
            self._push(key, {}, {_OBJECT: _encode(value)}, None)

    def put_state_dict(self, key: str, state_dict: Mapping[str, Any], dtype: Any) -> None:
        flat, paths = flatten_state_dict(state_dict)
        tensors = {name: value for name, value in flat.items() if isinstance(value, torch.Tensor)}
        others = {name: value for name, value in flat.items() if name not in tensors}
        self._push(key, tensors, {_STATE_DICT: _encode((paths, others))}, dtype)

    def get(self, key: str, into: Any, box: Any) -> Any:
        def read(contents: rdmad.Contents) -> Any:
            if _STATE_DICT in contents.metadata:
                raise rdmad.InvalidArgumentError(f"{key!r} is a state dict; use get_state_dict")
            if _OBJECT in contents.metadata:
                return _decode(contents.metadata[_OBJECT])
            if box is None:
                return self._pull(key, contents, {_VALUE: into})[_VALUE]
            dtype, shape = contents.tensors[_VALUE]
            part = torch.empty(box.local_shape, dtype=torch_dtype(dtype), device="cpu")
            wanted = {_VALUE: rdmad.Shard(part, shape, box.offsets)}
            self._client.pull(self._model(key), wanted, version=contents.version, run=_RUN)
            part = part.to(_empty_dtypes(contents).get(_VALUE, part.dtype))
            return part if into is None else into.detach().copy_(part)

        return self._read(key, read)

    def get_state_dict(self, key: str, into: Mapping[str, Any] | None, strict: bool) -> Any:
        given, given_paths = flatten_state_dict(into or {})

        def read(contents: rdmad.Contents) -> Any:
            if _STATE_DICT not in contents.metadata:
                raise rdmad.InvalidArgumentError(f"{key!r} is not a state dict; use get")
            paths, others = _decode(contents.metadata[_STATE_DICT])
            if strict and into is not None and given_paths != paths:
                raise rdmad.InvalidArgumentError(
                    f"the state dict {key!r} and the one given differ in "
                    f"{sorted(set(paths) ^ set(given_paths))[:5]}; match them, or give strict=False"
                )
            wanted = {name: given.get(name) for name in paths if name not in others}
            return unflatten_state_dict(self._pull(key, contents, wanted) | others, paths)

        return self._read(key, read)

    def keys(self, prefix: str | None) -> list[str]:
        names = {entry.model for entry in self._client.versions()}
        found = [unquote(n.removeprefix(self._prefix)) for n in names if n.startswith(self._prefix)]
        start = f"{prefix.removesuffix('.')}." if prefix else ""
        return sorted(key for key in found if f"{key}.".startswith(start))

    def exists(self, key: str) -> bool:
        return bool(self._client.versions(self._model(key)))

    def require(self, key: str) -> None:
        if not self.exists(key):
            raise KeyError(key)

    def delete(self, key: str) -> bool:
        try:
            self._client.remove(self._model(key))
        except rdmad.NotFoundError:
            return False
        return True

    def _model(self, key: str) -> str:
        return self._prefix + quote(key, safe="")

    def _push(self, key: str, tensors: dict[str, Any], notes: dict[str, str], dtype: Any) -> None:
        meshes = {t.device_mesh for t in tensors.values() if isinstance(t, DTensor)}
        ranks = sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})
        if empty := {name: t for name, t in tensors.items() if not t.numel()}:
            dtypes = {name: _cast(t.dtype, dtype) for name, t in empty.items()}
            notes = notes | {_EMPTY: _encode(dtypes)}
            tensors = tensors | {name: t.to(torch.uint8) for name, t in empty.items()}
        if len(empty) == len(tensors):
            tensors = tensors | {_FILLER: torch.zeros(1, device="cpu")}
        for tries_left in reversed(range(_TRIES)):
            try:
                # Each rank sees the last put commit before its next, so all guess the same number.
                return self._client.push(
                    self._model(key),
                    tensors,
                    rank=ranks.index(torch.distributed.get_rank()) if ranks else 0,
                    world_size=len(ranks) or 1,
                    run=_RUN,
                    keep=1,
                    dtype=dtype,
                    per_rank="*",
                    metadata=notes,
                    publication=True,
                ).wait_committed()
            except rdmad.Error as error:
                if ranks or not tries_left or not _lost_a_race(error):
                    raise
                time.sleep(_jitter.uniform(0, _MAX_PAUSE_SECONDS))
        return None

    def _read(self, key: str, read: Callable[[rdmad.Contents], T]) -> T:
        for _ in range(_TRIES - 1):
            with contextlib.suppress(rdmad.NotFoundError):  # A put has replaced it meanwhile.
                self.require(key)
                return read(self._client.describe(self._model(key), run=_RUN))
        return read(self._client.describe(self._model(key), run=_RUN))

    def _pull(self, key: str, contents: rdmad.Contents, into: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors that are given, with a cast if need be, and makes the others."""
        targets = {}
        for name, tensor in into.items():
            type_name, shape = contents.tensors[contents.aliases.get(name, name)]
            dtype = torch_dtype(type_name)
            if not isinstance(tensor, torch.Tensor):
                targets[name] = torch.empty(shape, dtype=dtype, device="cpu")
            else:
                targets[name] = (
                    tensor if tensor.dtype == dtype else torch.empty_like(tensor, dtype=dtype)
                )
        if targets:
            # No name is missing. This lets FP8 scales be cut in any way, as TorchStore does.
            self._client.pull(
                self._model(key), targets, version=contents.version, run=_RUN, strict=False
            )
        empty_dtypes = _empty_dtypes(contents)
        for name, tensor in into.items():
            if not isinstance(tensor, torch.Tensor):
                targets[name] = targets[name].to(empty_dtypes.get(name, targets[name].dtype))
            elif targets[name] is not tensor:
                tensor.detach().copy_(targets[name])
                targets[name] = tensor
        return targets


def _cast(dtype: torch.dtype, transfer_dtype: Any) -> torch.dtype:
    """What `push` would have stored."""
    is_castable = dtype in (torch.float32, torch.bfloat16, torch.float16)
    return transfer_dtype if is_castable and isinstance(transfer_dtype, torch.dtype) else dtype


def _empty_dtypes(contents: rdmad.Contents) -> Any:
    return _decode(contents.metadata[_EMPTY]) if _EMPTY in contents.metadata else {}


def _lost_a_race(error: rdmad.Error) -> bool:
    """Whether another process put the same key at the same moment."""
    signs = ("committed it first", "already committed", "pushed twice", "already pushing")
    return any(sign in str(error) for sign in signs)


def _encode(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def _decode(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))
