"""Converts users' tensors to the C++ client's shards. This runs for every tensor at every step."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from rdmad import _core, _cuda, _dtensor, _extra_state, _frameworks, _sharded_tensor, _subclasses
from rdmad._arguments import text
from rdmad._errors import InvalidArgumentError
from rdmad._name_rules import NameRules, name_rules
from rdmad._shard import Replica, Shard

# Each value is a tensor, a DTensor, a ShardedTensor, a Shard or a list of Shards.
NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class Module(Protocol):
    """A torch.nn.Module, typed without importing torch."""

    def named_modules(self) -> Any: ...


def each_named(tensors: NamedTensors | Module) -> Iterator[tuple[str, Any]]:
    """Yields (name, value) pairs, and refuses malformed or repeated entries."""
    if not isinstance(tensors, Iterable) or hasattr(tensors, "state_dict"):
        raise InvalidArgumentError(
            f"the tensors are given as a {type(tensors).__name__}; give a torch module, a mapping "
            "from names to tensors, such as a state_dict(), or (name, tensor) pairs"
        )
    seen = set()
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidArgumentError(
                f"one of the tensors is given as a {type(pair).__name__}; give (name, tensor) pairs"
            )
        name = text("a tensor's name", pair[0])
        if name in seen:
            raise InvalidArgumentError(
                f"tensor {name!r} is given twice; give it once, as a list of Shards if need be"
            )
        seen.add(name)
        yield name, pair[1]
        del pair  # A generator may want that memory for its next tensor.


class Intake:
    """Collects the shards of one call. Whatever it reads of a destination, `Watcher` must watch.

    Args:
        world_size: The push's world size. None for a reader, which takes every box that it holds.

    Attributes:
        storages: The storages of the torch tensors.
        streams: The CUDA stream that each device's shards were given.
        wrappers: The tensor subclasses whose inner tensors were taken.
        quantises: Whether `fp8=` applies to any tensor.
    """

    def __init__(self, world_size: int | None, rules: NameRules, *, writing: bool = False) -> None:
        self._writing = writing
        self._world_size = world_size
        self._rules = rules
        self._torch_tensor = _frameworks.torch_tensor_type()
        self._dtensor = _dtensor.dtensor_type()
        self._sharded_tensor = _sharded_tensor.sharded_tensor_type()
        self.streams = _cuda.CurrentStreams()
        self.shards = _core.ShardList(self._writing)
        self.last_tensor: Any = None
        self.storages: set[Any] = set()
        self.wrappers: list[Any] = []
        self.quantises = False

    def add(self, name: str, value: Any) -> None:
        if type(value) is self._torch_tensor:
            self._add_box(name, value, (), (), is_owner=True)
        elif isinstance(value, self._dtensor):
            self._add_dtensor(name, value)
        elif isinstance(value, self._sharded_tensor):
            self._add_sharded_tensor(name, value)
        elif isinstance(value, Shard):
            self._add_shard(name, value)
        elif _extra_state.is_nested(name, value):
            raise InvalidArgumentError(
                f"the extra state {name!r} is a {type(value).__name__}, which reaches a model only "
                "through set_extra_state; give the module itself"
            )
        elif isinstance(value, list | tuple):
            if self._writing and not value:
                raise InvalidArgumentError(f"tensor {name!r} is an empty list; give it a Shard")
            for shard in value:
                self._add_shard(name, shard)
        else:
            self._add_box(name, value, (), (), is_owner=True)

    def _add_dtensor(self, name: str, dtensor: Any) -> None:
        local, layout = _dtensor.unwrap(name, dtensor)
        if self._world_size == 1 and layout.local_shape != layout.global_shape:
            raise _only_a_part(name, "DTensor")
        if local is not dtensor._local_tensor:
            self.wrappers.append(dtensor._local_tensor)
        for box in layout.boxes:
            tensor = local if box.index is None else local[box.index]
            self._add_box(name, tensor, layout.global_shape, box.offset, layout.is_owner)

    def _add_sharded_tensor(self, name: str, sharded: Any) -> None:
        shards = _sharded_tensor.to_shards(sharded)
        held = sum(shard.tensor.numel() for shard in shards)
        if self._world_size == 1 and held != math.prod(sharded.metadata().size):
            raise _only_a_part(name, "ShardedTensor")
        for shard in shards:
            self._add_shard(name, shard)

    def _add_shard(self, name: str, shard: Any) -> None:
        if not isinstance(shard, Shard):
            raise InvalidArgumentError(
                f"tensor {name!r} is a list with a {type(shard).__name__} in it; give a tensor, or "
                "a list of rdmad.Shard"
            )
        if isinstance(shard.tensor, self._dtensor):
            raise InvalidArgumentError(
                f"tensor {name!r} is a Shard of a DTensor; give the DTensor itself, or a Shard of "
                "its to_local()"
            )
        is_owner = not isinstance(shard, Replica)
        self._add_box(name, shard.tensor, shard.global_shape, shard.offset, is_owner)

    def _add_box(
        self,
        name: str,
        tensor: Any,
        global_shape: tuple[int, ...],
        offset: tuple[int, ...],
        is_owner: bool,
    ) -> None:
        # A rank that leaves a replica to its owner still declares it, so that a gap is noticed.
        declare_only = not is_owner and self._world_size not in (None, 1)
        if declare_only and not global_shape:
            return  # A scalar has no empty box.
        allocation = dtype = None
        # By DLPack's rules, other frameworks order their work before the default stream.
        stream = 0
        if isinstance(tensor, self._torch_tensor):
            if type(tensor) is not self._torch_tensor and _subclasses.is_wrapper(tensor):
                self.wrappers.append(tensor)
                tensor = _subclasses.unwrap(name, tensor)
            array, storage, allocation = _frameworks.export_torch(name, tensor, self._writing)
            self.storages.add(storage)
            if tensor.is_cuda:
                stream = self.streams[tensor.get_device()]
        else:
            array, dtype = _frameworks.export_other(tensor)
        cast_to, per_rank, fp8 = self._rules[name]
        if fp8 is not None and not self.quantises:
            self.quantises = _frameworks.is_quantisable(tensor)
        self.shards.add(
            name,
            array,
            global_shape,
            offset,
            allocation,
            dtype,
            cast_to,
            per_rank,
            declare_only,
            stream,
            fp8,
        )
        self.last_tensor = tensor


def _only_a_part(name: str, kind: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"tensor {name!r} is a {kind} of which this rank holds only a part; push from every rank, "
        "and give rank= and world_size=, or the module itself"
    )


def take_in(
    tensors: Mapping[str, Any], *, writing: bool, streams: Mapping[int, int] | None = None
) -> Intake:
    """Collects a reader's tensors.

    Args:
        streams: CUDA streams by device, to use in place of the current ones.
    """
    intake = Intake(None, name_rules(), writing=writing)
    intake.streams.update(streams or {})
    for name, value in each_named(tensors):
        if not _extra_state.is_unwanted(name, value):
            intake.add(name, value)
    return intake


def destinations(into: NamedTensors) -> _core.ShardList:
    """Collects newly allocated tensors, which need no checks against a model."""
    intake = Intake(None, name_rules(), writing=True)
    for name, value in each_named(into):
        intake.add(name, value)
    return intake.shards
