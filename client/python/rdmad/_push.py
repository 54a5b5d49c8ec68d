"""Pushing a module, a state dict, or a stream of tensors."""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rdmad import _core, _extra_state
from rdmad._arguments import seconds, whole_number
from rdmad._checkpoint import Outline, Source
from rdmad._errors import FailedPreconditionError, InvalidArgumentError
from rdmad._frameworks import torch_tensor_type
from rdmad._intake import Intake, NamedTensors, each_named
from rdmad._merged import MergeWatch
from rdmad._module import Weights, is_module
from rdmad._name_rules import NameRules
from rdmad._naming import checkpoint_of
from rdmad._threads import in_thread
from rdmad._unmatched import CastWatch, refuse_idle_fp8

# Containers whose tensors all exist already. Any other iterable may make its tensors lazily, even
# if it has a length, as tqdm does.
_ALL_AT_ONCE: tuple[type, ...] = (dict, list, tuple, type({}.items()))


class _NotPushed:
    """The handle on a data-parallel rank that does not push, and so does not know the version."""

    def host_staging(self) -> str:
        return ""

    def host_staging_is_planned(self) -> bool:
        return False

    def gpu_bytes(self) -> int:
        return 0

    def _refuse(self, *_: object) -> NoReturn:
        raise FailedPreconditionError(
            "only the first rank of a DistributedDataParallel module, or of ZeRO below stage 3, "
            "pushes it, so this one has no version to tell or wait for; ask on that rank, or give "
            "rank= and world_size= on all"
        )

    version = run = wait_committed = _refuse


class PushHandle:
    """The result of `Client.push`: one rank's snapshot, which may not have committed yet."""

    def __init__(self, native: _core.PushHandle | _NotPushed, client: object) -> None:
        self._native = native
        self._client = client  # Keeps the client from being collected, which would close it.

    @property
    def version(self) -> int:
        """The number of the version that was pushed."""
        return self._native.version()

    @property
    def run(self) -> str:
        """The label of the version's run."""
        return self._native.run()

    @property
    def gpu_bytes(self) -> int:
        """How many bytes of the snapshot are in GPU memory."""
        return self._native.gpu_bytes()

    @property
    def host_staging(self) -> str:
        """Why part of a snapshot of GPU tensors is in host memory. Empty if no part is."""
        return self._native.host_staging()

    def wait_committed(self, timeout: float | None = None) -> None:
        """Waits until the version commits, or raises the reason that it failed.

        The push's own timeout limits how long the commit may take. If `timeout` expires first, this
        raises DeadlineExceededError and the push continues.
        """
        self._native.wait_committed(seconds(timeout))

    async def wait_committed_async(self, timeout: float | None = None) -> None:
        """The awaitable form of `wait_committed`."""
        await in_thread(lambda: self.wait_committed(timeout))


@dataclass(frozen=True)
class Part:
    """What one rank contributes to a version.

    Attributes:
        tensors: None on a data-parallel rank other than the first. The first rank pushes alone,
            because no rank can tell whether the others will call `push`.
        is_of_module: The tensors came from a module, whose layers were already checked for merged
            adapters.
    """

    tensors: NamedTensors | None
    rank: int = 0
    world_size: int = 1
    outline: Outline = field(default_factory=Outline)
    is_of_module: bool = False


def resolve(tensors: Any, rank: Any, world_size: Any, lora: Any) -> Part:
    """Turns the arguments of `push` into a Part, filling in the rank and the world size."""
    if is_module(tensors):
        weights = Weights(tensors)
        if rank is None and world_size is None and weights.is_later_replica():
            return Part(None)
        checkpoint = checkpoint_of(tensors, weights, lora)
    elif lora is not None:
        raise InvalidArgumentError("lora= is for a PEFT model; give the module itself")
    elif isinstance(tensors, Source):
        checkpoint = tensors.look()
    else:
        return Part(tensors, *_place(rank, world_size, []))
    place = _place(rank, world_size, checkpoint.ranks)
    return Part(checkpoint.tensors, *place, checkpoint.outline, is_of_module=True)


def _place(rank: Any, world_size: Any, ranks: list[int]) -> tuple[int, int]:
    if world_size is None:
        world_size = len(ranks) or 1
    world_size = whole_number("world_size", world_size, least=1)
    if rank is None and ranks:
        own = sys.modules["torch.distributed"].get_rank()
        if world_size != len(ranks) or own not in ranks:
            raise InvalidArgumentError(
                f"the module is sharded over the ranks {ranks}, which does not tell rank {own} its "
                f"place among {world_size}; give both rank= and world_size="
            )
        rank = ranks.index(own)
    return 0 if rank is None else whole_number("rank", rank), world_size


def push(
    client: _core.Client,
    model: str,
    part: Part,
    options: _core.PushOptions,
    rules: NameRules,
    casts: CastWatch,
) -> _core.PushHandle | _NotPushed:
    if part.tensors is None:
        return _NotPushed()
    tensors, world_size = part.tensors, part.world_size
    names: list[str] = []
    merges = MergeWatch(is_reader=False)

    def check_whole(quantises: bool) -> None:
        merges.check()
        # With several ranks, fp8= may rightly match nothing here.
        if world_size == 1 and not quantises:
            refuse_idle_fp8(rules, names)
        casts.check(rules, names)

    if isinstance(tensors, _ALL_AT_ONCE):
        intake = Intake(world_size, rules)
        for name, value in _each_tensor(tensors):
            names.append(name)
            if not part.is_of_module:
                merges.add(name, value)
            intake.add(name, value)
        check_whole(intake.quantises)
        return client.push(model, intake.shards, options)

    stream = client.begin_push(model, options)
    ties = _StreamTies()
    quantises = False
    try:
        for name, value in _each_tensor(tensors):
            names.append(name)
            if not part.is_of_module:
                merges.add(name, value)
            intake = Intake(world_size, rules)
            intake.add(name, value)
            ties.add(stream, name, intake)
            quantises |= intake.quantises
            del value, intake  # A generator may want that memory for its next tensor.
        check_whole(quantises)
    except BaseException as error:
        stream.abort(f"{type(error).__name__}: {error}")
        raise
    return stream.finish()


def _each_tensor(tensors: NamedTensors) -> Iterator[tuple[str, Any]]:
    for name, value in each_named(tensors):
        if _extra_state.is_nested(name, value):
            yield from _extra_state.flatten(name, value).items()
        else:
            yield name, value
        del value  # A generator may want that memory for its next tensor.


class _StreamTies:
    """Finds tied weights in a stream of tensors.

    An equal address proves nothing here: a generator may free a tensor and get the same memory
    again, or refill one buffer. So the earlier tensor's storage must still be alive, with no write
    that torch has counted. torch does not count a collective's writes, so the bytes are compared
    too.
    """

    def __init__(self) -> None:
        self._by_address: dict[int, tuple[str, weakref.ref[Any], int]] = {}

    def add(self, stream: _core.PushStream, name: str, intake: Intake) -> None:
        address = intake.shards.address()
        storage, writes = _storage_of(intake.last_tensor) if address else (None, 0)
        if storage is not None and address in self._by_address:
            earlier, earlier_storage, earlier_writes = self._by_address[address]
            is_same = earlier_storage() is storage and earlier_writes == writes
            if is_same and stream.add_as_alias(intake.shards, earlier):
                return
        stream.add(intake.shards)
        if storage is not None:
            self._by_address[address] = name, weakref.ref(storage), writes


def _storage_of(tensor: Any) -> tuple[object, int]:
    """Returns the memory's owner, or None if it takes no weak reference, and its write count."""
    if isinstance(tensor, torch_tensor_type()):
        return tensor.untyped_storage(), 0 if tensor.is_inference() else tensor._version
    base = getattr(tensor, "base", None)
    owner = tensor if base is None else base
    return owner if type(owner).__weakrefoffset__ else None, 0
