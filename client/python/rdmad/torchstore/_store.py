"""Stores each key as a model, and each put as its one kept version. Every call blocks."""

import collections
import contextlib
import glob
import os
import random
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict

import rdmad
from rdmad._frameworks import torch_dtype
from rdmad.torchstore._notes import EMPTY, OBJECT, STATE_DICT, Notes, decode, encode
from rdmad.torchstore._roles import RankRole, mesh_ranks, refuse_stages, world

T = TypeVar("T")

_RUN = "torchstore"  # One label for all puts without a role, so that no putter is fenced.
_VALUE = "value"
_FILLER = "rdmad/filler"  # A version needs at least one byte.
_NOTES = "rdmad/notes/"  # Only rank 0's metadata is kept, so other ranks push notes as tensors.
_TRIES = 32  # A put or a get may lose a race with each of many concurrent puts.
_MAX_PAUSE_SECONDS = 0.05
_jitter = random.SystemRandom()  # Not seeded, because the ranks of a job often share a seed.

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
        self.role: RankRole | None = None
        self._client = rdmad.connect()
        self._prefix = f"{quote(name, safe='')}/key="
        self._steps: collections.Counter[str] = collections.Counter()

    def put(self, key: str, value: Any) -> None:
        tensors = {_VALUE: value} if isinstance(value, torch.Tensor) else {}
        metadata = {EMPTY: encode(_empty_dtypes(tensors))} if tensors else {OBJECT: encode(value)}
        self._replace(key, mesh_ranks(tensors.values()), tensors, metadata, None)

    def put_state_dict(
        self, key: str, state_dict: Mapping[str, Any], dtype: Any, preserved: Collection[str]
    ) -> None:
        # Count a failed put too, or this rank's next put would join the others' previous one.
        self._steps[key] += 1
        flat, paths = flatten_state_dict(state_dict)
        tensors = {name: value for name, value in flat.items() if isinstance(value, torch.Tensor)}
        others = {name: value for name, value in flat.items() if name not in tensors}
        notes = Notes(paths, others, _empty_dtypes(tensors, dtype, preserved))
        if dtype is not None and preserved:
            dtype = {glob.escape(name): None for name in tensors if name in preserved} | {
                "*": dtype
            }
        if self.role is RankRole.PUBLISHER:
            self._publish(key, tensors, notes, dtype)
            return
        if self._newest_run(key) not in (None, _RUN):  # Our label would fence their trainer.
            raise rdmad.FailedPreconditionError(
                f"publishers have put {key!r}, and this process is not one. Give each job its own "
                "RDMAD_NAMESPACE, or delete the key if their job has ended"
            )
        ranks = mesh_ranks(tensors.values())
        refuse_stages(self._model(key), ranks, flat)
        self._replace(key, ranks, tensors, notes.to_metadata(), dtype)

    def get(self, key: str, into: Any, box: Any) -> Any:
        def read(contents: rdmad.Contents) -> Any:
            if STATE_DICT in contents.metadata:
                raise rdmad.InvalidArgumentError(f"{key!r} is a state dict; use get_state_dict")
            if OBJECT in contents.metadata:
                return decode(contents.metadata[OBJECT])
            empty = Notes.from_metadata(contents.metadata).empty
            if box is None:
                return self._pull(key, contents, {_VALUE: into}, empty)[_VALUE]
            dtype, shape = contents.tensors[_VALUE]
            part = torch.empty(box.local_shape, dtype=torch_dtype(dtype), device="cpu")
            wanted = {_VALUE: rdmad.Shard(part, shape, box.offsets)}
            self._client.pull(self._model(key), wanted, version=contents.version, run=contents.run)
            part = part.to(empty.get(_VALUE, part.dtype))
            return part if into is None else into.detach().copy_(part)

        return self._read(key, read)

    def get_state_dict(self, key: str, into: Mapping[str, Any] | None, strict: bool) -> Any:
        given, given_paths = flatten_state_dict(into or {})

        def read(contents: rdmad.Contents) -> Any:
            if STATE_DICT not in contents.metadata:
                raise rdmad.InvalidArgumentError(f"{key!r} is not a state dict; use get")
            notes = self._read_notes(key, contents)
            paths = notes.paths
            if into is not None and self.role is RankRole.REQUESTER:
                paths = {name: path for name, path in paths.items() if name in given}
            if strict and into is not None and given_paths != paths:
                raise rdmad.InvalidArgumentError(
                    f"the state dict {key!r} and the one given differ in "
                    f"{sorted(set(paths) ^ set(given_paths))[:5]}; match them, or give strict=False"
                )
            wanted = {name: given.get(name) for name in paths if name not in notes.others}
            values = self._pull(key, contents, wanted, notes.empty) | notes.others
            return unflatten_state_dict({name: values[name] for name in paths}, paths)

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

    def _publish(self, key: str, tensors: dict[str, Any], notes: Notes, dtype: Any) -> None:
        """Pushes every rank's nth put of a key as version n of a training loop (docs/runs.md).

        So steps never mix, a restarted trainer begins a new run, and no other job can put the key
        while this job lives. A plain tensor that several ranks put must be the same on each.
        """
        rank, size = world()
        if rank > 0 and not notes.are_implied():
            tensors = tensors | {f"{_NOTES}{rank:09}": notes.to_tensor()}
        self._client.push(
            self._model(key),
            _pushable(tensors),
            version=self._steps[key],
            rank=rank,
            world_size=size,
            keep=1,
            dtype=dtype,
            metadata=notes.to_metadata() if rank == 0 else None,
        ).wait_committed()

    def _replace(
        self,
        key: str,
        ranks: list[int],
        tensors: dict[str, Any],
        metadata: dict[str, str],
        dtype: Any,
    ) -> None:
        """Replaces a key's value. Any process may put at any time, and the last to commit wins."""
        for tries_left in reversed(range(_TRIES)):
            pushed = None
            try:
                # Each rank waits for each commit, so all ranks get the same default version.
                pushed = self._client.push(
                    self._model(key),
                    _pushable(tensors),
                    rank=ranks.index(world()[0]),
                    world_size=len(ranks),
                    run=_RUN,
                    keep=1,
                    dtype=dtype,
                    per_rank="*",
                    metadata=metadata,
                    publication=True,
                )
                return pushed.wait_committed()
            except rdmad.Error as error:
                if (
                    len(ranks) > 1
                    or not tries_left
                    or not _may_be_a_race(error, pushed is not None)
                ):
                    raise
                time.sleep(_jitter.uniform(0, _MAX_PAUSE_SECONDS))
        return None

    def _read(self, key: str, read: Callable[[rdmad.Contents], T]) -> T:
        for _ in range(_TRIES - 1):
            with contextlib.suppress(rdmad.NotFoundError):  # A put has replaced it meanwhile.
                return read(self._describe(key))
        return read(self._describe(key))

    def _describe(self, key: str) -> rdmad.Contents:
        run = self._newest_run(key)
        if run is None:
            raise KeyError(key)
        # Do not name the publishers' run, which would read it even when their job is over.
        return self._client.describe(self._model(key), run=_RUN if run == _RUN else None)

    def _newest_run(self, key: str) -> str | None:
        versions = self._client.versions(self._model(key))
        return min(versions, key=lambda version: version.age_seconds).run if versions else None

    def _read_notes(self, key: str, contents: rdmad.Contents) -> Notes:
        notes = Notes.from_metadata(contents.metadata)
        names = [*contents.tensors, *contents.aliases]
        of_ranks = dict.fromkeys(sorted(name for name in names if name.startswith(_NOTES)))
        for tensor in self._pull(key, contents, of_ranks, {}).values():
            notes.add(Notes.from_tensor(tensor))
        implied = {name: (name,) for name in names if name != _FILLER and name not in of_ranks}
        notes.add(Notes(implied, {}, {}))
        return notes

    def _pull(
        self,
        key: str,
        contents: rdmad.Contents,
        into: dict[str, Any],
        empty: Mapping[str, torch.dtype],
    ) -> dict[str, Any]:
        """Fills the given tensors, with a cast if needed, and allocates the other entries."""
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
            # No name is missing. strict=False allows any cut of FP8 scales, as TorchStore does.
            self._client.pull(
                self._model(key), targets, version=contents.version, run=contents.run, strict=False
            )
        for name, tensor in into.items():
            if not isinstance(tensor, torch.Tensor):
                targets[name] = targets[name].to(empty.get(name, targets[name].dtype))
            elif targets[name] is not tensor:
                tensor.detach().copy_(targets[name])
                targets[name] = tensor
        return targets


def _pushable(tensors: dict[str, Any]) -> dict[str, Any]:
    empty = {name: tensor.to(torch.uint8) for name, tensor in tensors.items() if not tensor.numel()}
    filler = {_FILLER: torch.zeros(1, device="cpu")} if len(empty) == len(tensors) else {}
    return tensors | empty | filler


def _empty_dtypes(
    tensors: dict[str, Any], transfer_dtype: Any = None, preserved: Collection[str] = ()
) -> dict[str, torch.dtype]:
    """Returns the dtypes in which `push` would have stored the empty tensors."""
    return {
        name: tensor.dtype if name in preserved else _cast(tensor.dtype, transfer_dtype)
        for name, tensor in tensors.items()
        if not tensor.numel()
    }


def _cast(dtype: torch.dtype, transfer_dtype: Any) -> torch.dtype:
    is_castable = dtype in (torch.float32, torch.bfloat16, torch.float16)
    return transfer_dtype if is_castable and isinstance(transfer_dtype, torch.dtype) else dtype


def _may_be_a_race(error: rdmad.Error, was_sealed: bool) -> bool:
    """Whether two simultaneous puts of one key can cause this error.

    Either the other put took the number, or both sealed it as rank 0 and the commit refused them.
    """
    if isinstance(error, rdmad.InvalidArgumentError):
        return was_sealed
    return isinstance(error, rdmad.AlreadyExistsError | rdmad.FailedPreconditionError)
