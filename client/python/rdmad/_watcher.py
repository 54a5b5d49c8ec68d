"""Builds a `_core.Watch` over everything that a destination's shards and checks depend on.

If none of it has changed, looking the destination up again would find the same memory and no fault,
so an install may skip that (CURRENT). Whatever `Intake`, `Weights` or `Audit` reads must be watched
here, or be refused with `UnwatchableError`.
"""

import collections
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

from rdmad import _core, _dtensor, _frameworks, _fsdp2, _module, _subclasses
from rdmad._census import Owner
from rdmad._lost_writes import Audit
from rdmad._shard import Shard

_TENSOR_MARKS = ("_fsdp_flattened", "ds_shape")
_SPEC_FIELDS = ("mesh", "placements", "tensor_meta", "shard_order")
_HOOK_TABLES = ("_load_state_dict_post_hooks", "_state_dict_hooks", "_state_dict_pre_hooks")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_FIELDS = (
    *_MODULE_TABLES,
    *_HOOK_TABLES,
    "_non_persistent_buffers_set",
    "_load_from_state_dict",
    "load_state_dict",
    "state_dict",
    "merged",
    "merged_adapters",
)

_base = operator.attrgetter("_base")
_array_base = operator.attrgetter("base")
_dtype = operator.attrgetter("dtype")


class UnwatchableError(Exception):
    """No watch can cover this destination, so it must be looked up at every install."""


class Watcher:
    """Fills one watch. It keeps no tensor, since the watch compares reference counts."""

    def __init__(self, root: Any) -> None:
        self._shards_by_copy = _fsdp2.shards_by_copy()
        self._watch = _core.Watch(root, self._shards_by_copy)
        self._torch: Any = sys.modules.get("torch")
        self._tensor_type = _frameworks.torch_tensor_type()
        self._dtensor = _dtensor.dtensor_type()
        self._audit: Audit | None = None
        self._counts_references = False
        self._seen: set[int] = set()  # Values, classes, storages and the like, by id.
        self._bases: set[int] = set()
        self._members: dict[int, set[int]] = {}  # The modules of each model, by id.

    def seal(self, root: Any) -> _core.Watch:
        if not self._watch.seal(root, self._shards_by_copy):
            raise UnwatchableError
        return self._watch

    def add_module(self, module: Any) -> None:
        """Watches what `Weights` reads."""
        if not self._is_new(module):
            return
        if not _module.is_plain(module):
            raise UnwatchableError
        watch, state = self._watch, vars(module)
        watch.attributes(module, _MODULE_FIELDS)
        self._add_class(type(module), _extra_state_getter)
        if (adapters := state.get("merged_adapters")) is not None:
            watch.value(adapters, bool)
        for key in (*_HOOK_TABLES, "_parameters", "_modules"):
            watch.entries(_plain_dict(state[key]))
        buffers, unsaved = _plain_dict(module._buffers), module._non_persistent_buffers_set
        watch.entries(buffers, unsaved)  # Non-persistent buffers may change at every forward pass.
        if buffers:
            watch.value(unsaved, frozenset)
        for parameter in module._parameters.values():
            if parameter is not None:
                self._add_value(self._shards_by_copy.get(id(parameter), parameter))
        for key, buffer in buffers.items():
            if buffer is not None and key not in unsaved:
                self._add_value(self._shards_by_copy.get(id(buffer), buffer))
        for child in module._modules.values():
            if child is not None:
                self.add_module(child)

    def add_dict(self, tensors: Any, audit: Audit, *, count_references: bool) -> None:
        """Watches what `Intake` and `Audit` read.

        Args:
            count_references: Also watch who refers to the tensors, not only who uses their memory.
        """
        self._audit, self._counts_references = audit, count_references
        self._watch.entries(_plain_dict(tensors))
        self._watch.value(tensors, _is_state_dict)
        for value in tensors.values():
            self._add_value(value)

    def _add_owner(self, owner: Owner, model: "weakref.ref[Any] | None") -> None:
        """Watches that the owner still has the same memory, and is still a part of its model."""
        watch, module = self._watch, owner.module()
        if module is None:
            raise UnwatchableError
        whole = model() if model else None
        if model is None or whole is None:
            watch.referent(owner.module)
            watch.attributes(module, _MODULE_TABLES)
        elif id(module) not in self._members_of(model, whole):
            raise UnwatchableError
        watch.entry(_plain_dict(vars(module).get(owner.table)), owner.key)
        tensor = owner.tensor(self._shards_by_copy)
        if id(tensor) in self._seen:  # The dict has this very object.
            return
        if isinstance(tensor, self._dtensor):
            watch.slot(tensor, self._dtensor._local_tensor)
            tensor = tensor._local_tensor
        if not isinstance(tensor, self._tensor_type) or _subclasses.is_wrapper(tensor):
            raise UnwatchableError
        watch.instance(tensor)
        watch.identity(tensor, type(tensor).untyped_storage)

    def _members_of(self, reference: "weakref.ref[Any]", model: Any) -> set[int]:
        if (members := self._members.get(id(model))) is None:
            members = self._members[id(model)] = set()
            self._watch.referent(reference)
            unvisited = [model]
            while unvisited:
                if (module := unvisited.pop()) is not None and id(module) not in members:
                    members.add(id(module))
                    self._watch.attributes(module, _MODULE_TABLES)
                    self._watch.entries(_plain_dict(module._modules))
                    unvisited += reversed(module._modules.values())
        return members

    def _add_value(self, value: Any) -> None:
        if not self._is_new(value):
            return
        watch = self._watch
        if isinstance(value, self._dtensor):
            self._add_dtensor(value)
        elif isinstance(value, self._tensor_type):
            self._add_tensor(value)
        elif isinstance(value, Shard):
            for field in Shard.__slots__:
                watch.slot(value, getattr(type(value), field))
            self._keep_constants(value.global_shape, value.offset)
            self._add_value(value.tensor)
        elif type(value) in (list, tuple):
            watch.elements(value)
            for shard in value:
                self._add_value(shard)
        elif type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            self._add_array(value)
        else:
            raise UnwatchableError
        if self._counts_references:
            watch.value(value, sys.getrefcount)

    def _add_tensor(self, tensor: Any) -> None:
        if _subclasses.is_wrapper(tensor):
            raise UnwatchableError
        watch, kind, storage = self._watch, type(tensor), tensor.untyped_storage()
        watch.attributes(tensor, _TENSOR_MARKS)
        if hasattr(tensor, "ds_shape"):
            raise UnwatchableError
        watch.geometry(tensor, _exporter_for(kind))
        watch.identity(tensor, kind.untyped_storage)
        watch.identity(tensor, kind.is_neg)
        if tensor.is_complex():
            watch.identity(tensor, kind.is_conj)
        if self._audit:
            watch.identity(tensor, _base)
            if (base := tensor._base) is None:
                watch.value(tensor, kind._use_count)
            elif id(base) not in self._bases:
                self._bases.add(id(base))
                watch.value(tensor, _count_base if self._counts_references else _look_at_base)
        if self._is_new(storage):
            watch.referent(weakref.ref(storage))
            watch.value(storage, type(storage).nbytes)
            if self._audit:
                watch.keep(address := storage._cdata)  # Safe: the watch holds the storage first.
                watch.value(address, self._torch._C._storage_Use_Count)
                if found := self._audit.owner_of(storage):  # Now, while it is in the CPU's cache.
                    self._add_owner(*found)

    def _add_dtensor(self, dtensor: Any) -> None:
        watch, spec = self._watch, dtensor._spec
        watch.attributes(dtensor, _TENSOR_MARKS)
        watch.slot(dtensor, self._dtensor._spec)
        watch.slot(dtensor, self._dtensor._local_tensor)
        if self._is_new(spec):
            watch.attributes(spec, _SPEC_FIELDS)
            watch.keep(spec.mesh)
            watch.keep(spec.tensor_meta)
            self._keep_constants(spec.placements, getattr(spec, "shard_order", None) or ())
            if self._is_new(spec.mesh):
                watch.value(spec.mesh, _coordinate)
        self._add_value(dtensor._local_tensor)

    def _add_array(self, array: Any) -> None:
        base = array.base
        while isinstance(base, type(array)):
            base = base.base
        if isinstance(base, self._tensor_type):
            raise UnwatchableError
        self._watch.instance(array)
        self._watch.geometry(array, None)
        self._watch.value(array, _dtype)
        self._watch.identity(array, _array_base)

    def _add_class(self, kind: type, question: Callable[[Any], Any]) -> None:
        if self._is_new(kind):
            self._watch.keep(kind)
            self._watch.value(kind, question)

    def _keep_constants(self, *constants: Any) -> None:
        """Keeps tuples alive. Links compare addresses, so no other tuple may reuse one of these."""
        for constant in constants:
            if not isinstance(constant, tuple):
                raise UnwatchableError
            self._watch.keep(constant)

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen:
            return False
        self._seen.add(id(value))
        return True


def _plain_dict(table: Any) -> Any:
    """Refuses a dict subclass that overrides access, because a watch reads the raw entries."""
    kind = type(table)
    if kind is dict or kind is collections.OrderedDict:
        return table
    for plain in (collections.OrderedDict, dict):
        if issubclass(kind, plain) and all(
            getattr(kind, method) is getattr(plain, method)
            for method in ("items", "values", "get", "__getitem__")
        ):
            return table
    raise UnwatchableError


def _exporter_for(kind: type) -> Callable[[Any], Any] | None:
    """Returns None if the watch can read such a tensor directly, which is several times faster."""
    if type(getattr(kind, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule":
        return None
    return sys.modules["torch"].utils.dlpack.to_dlpack  # type: ignore[no-any-return]


def _is_state_dict(tensors: Any) -> bool:
    return hasattr(tensors, "_metadata")


def _extra_state_getter(kind: Any) -> Any:
    return kind.get_extra_state


def _coordinate(mesh: Any) -> tuple[int, ...]:
    return tuple(mesh.get_coordinate() or ())


def _look_at_base(view: Any) -> int:
    base = view._base
    if base.untyped_storage() is not view.untyped_storage() or hasattr(base, "_fsdp_flattened"):
        raise UnwatchableError
    return int(base._use_count())


def _count_base(view: Any) -> tuple[int, int]:
    return _look_at_base(view), sys.getrefcount(view._base)
