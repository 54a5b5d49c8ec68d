"""Uses reference counts to tell who else holds the memory of a dict's torch tensors.

A state dict's tensor is an alias of its parameter, so their storage has two users. A copy's storage
has one. Nothing here keeps a tensor, since that would change the counts.
"""

import collections
import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rdmad import _dtensor, _fsdp1, _sharded_tensor, _subclasses
from rdmad._errors import InvalidArgumentError
from rdmad._shard import Shard


class Memory:
    """One storage, and the dict's tensors in it."""

    __slots__ = (
        "_ours",
        "_views",
        "is_array",
        "is_flattened",
        "is_left",
        "is_parameter",
        "names",
        "storage",
    )

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.names: list[str] = []
        self.is_parameter = False  # The dict has the Parameter itself, not an alias of it.
        self.is_array = False  # The dict has an array from `tensor.numpy()`.
        self.is_flattened = False  # FSDP1 manages it.
        self.is_left = False  # The dict has a view of a Parameter that has moved.
        self._ours: set[int] = set()
        self._views: dict[int, int] = {}

    def other_users(self) -> int:
        """Counts the tensors that use the storage, besides the dict's own and their bases."""
        return self._users() - len(self._ours)

    def strangers(self) -> int:
        """Like `other_users`, but without views that others have taken of the dict's tensors."""
        return max(self._users() - sum(self._views.values()), 0)

    def is_private(self) -> bool:
        """Whether only tensors can reach the storage, and no array, file or other process."""
        is_shared = self.storage.device.type == "cpu" and self.storage.is_shared()
        is_torchs = self.storage.resizable() or self.is_array  # `numpy()` forbids resizing.
        return bool(is_torchs and self.storage.nbytes() and not is_shared)

    def _users(self) -> int:
        # The storage's Python object is one of those counted.
        return int(sys.modules["torch"]._C._storage_Use_Count(self.storage._cdata)) - 1


def survey(tensors: Mapping[str, Any]) -> dict[Any, Memory]:
    """Groups a dict's tensors by storage.

    The counts are wrong while a ShardList has the tensors.
    """
    found: dict[Any, Memory] = {}
    torch = sys.modules.get("torch")
    if torch is None:
        return found
    plain, parameter = torch.Tensor, torch.nn.Parameter
    for name, value in tensors.items():
        for tensor in (value,) if type(value) is plain else plain_tensors(name, value):
            try:
                storage = tensor.untyped_storage()
            except (RuntimeError, ValueError):
                continue  # It has no memory, which Intake will report.
            memory = found.get(storage)
            if memory is None:
                memory = found[storage] = Memory(storage)
            memory.names.append(name)
            memory._ours.add(id(tensor))
            root = tensor._base
            if root is None:
                root = tensor
            elif root.untyped_storage() is storage:
                memory._ours.add(id(root))
            else:
                memory.is_left |= isinstance(root, parameter)
                root = tensor
            if type(value) is not plain or root is not tensor:
                memory.is_parameter |= isinstance(value, parameter)
                memory.is_array |= _is_array(value.tensor if isinstance(value, Shard) else value)
                memory.is_flattened |= _fsdp1.is_flattened(tensor)
            memory._views[id(root)] = root._use_count()  # Counts `root` and each view of it.
    return found


def plain_tensors(name: str, value: Any) -> list[Any]:
    """The torch tensors that hold the memory of a dict's value."""
    parts = _parts(name, value)
    if parts is None:
        return [value]
    return [tensor for part in parts for tensor in plain_tensors(name, part)]


def storages_of(value: Any) -> list[Any]:
    """Returns the storages of a value's torch tensors, or none if they cannot be written."""
    if "torch" not in sys.modules:
        return []
    try:
        return [part.untyped_storage() for part in plain_tensors("", value)]
    except (InvalidArgumentError, RuntimeError, ValueError):  # Quantised, sparse or lazy.
        return []


def referred_to(tensors: Mapping[str, Any], names: Iterable[str]) -> set[str]:
    """Returns the names whose value, or a part or base of it, is referenced outside the dict."""
    graph = _Graph(tensors, names)
    spare, (of_any, of_base) = graph.spare_references(), _spare_in_control()
    outside = {key for key, n in spare.items() if n > (of_base if key in graph.bases else of_any)}
    return {name for name, keys in graph.reached.items() if not outside.isdisjoint(keys)}


def _parts(name: str, value: Any) -> Sequence[Any] | None:
    """Returns the objects that hold a value's memory, or None if it is a plain torch tensor."""
    torch = sys.modules["torch"]
    if type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        return None
    if isinstance(value, _dtensor.dtensor_type()):
        return (value._local_tensor,)
    if isinstance(value, Shard):
        return (value.tensor,)
    if isinstance(value, list | tuple):
        return [part for part in value if isinstance(part, Shard)]
    if isinstance(value, _sharded_tensor.sharded_tensor_type()):
        return [shard.tensor for shard in value.local_shards()]
    if _is_array(value) and (_is_array(value.base) or isinstance(value.base, torch.Tensor)):
        return (value.base,)
    if not isinstance(value, torch.Tensor):
        return ()
    return (_subclasses.inner(name, value),) if _subclasses.is_wrapper(value) else None


def _is_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


class _Graph:
    """The objects that some of a dict's entries lead to, and the references among them, by id."""

    def __init__(self, tensors: Mapping[str, Any], names: Iterable[str]) -> None:
        self.reached: dict[str, list[int]] = {}
        self.bases: set[int] = set()
        self._objects: dict[int, Any] = {}
        self._references: dict[int, int] = collections.defaultdict(int)
        for name in names:
            if name not in self.reached:
                self.reached[name] = []
                self._visit(name, tensors[name], references=1)

    def spare_references(self) -> dict[int, int]:
        """Returns each object's references from outside the graph, plus a constant offset."""
        return {k: sys.getrefcount(self._objects[k]) - self._references[k] for k in self._objects}

    def _visit(self, name: str, value: Any, references: int) -> None:
        is_new = id(value) not in self._objects
        self._objects[id(value)] = value
        self._references[id(value)] += references
        self.reached[name].append(id(value))
        parts = _parts(name, value)
        for part in parts or ():
            self._visit(name, part, references=is_new)
        if parts is None and (base := value._base) is not None:
            self.bases.add(id(base))
            # Whether a view adds a reference varies by release.
            self._visit(name, base, references=0)


@functools.cache
def _spare_in_control() -> tuple[int, int]:
    """Measures that constant offset, for a view that only a dict refers to and for its base."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        control = {"": torch.empty(2, device="cpu")[:1]}
    graph = _Graph(control, control)
    of_view, of_base = graph.spare_references().values()
    return of_view, of_base
