"""A torch module's weights: its parameters and persistent buffers, by the plain model's names.

They are read from the module's own tables, since `state_dict()` gathers under FSDP1 and reshards
under FSDP2. Only a module that customises its state dict, or its loading, is asked for one.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rdmad import _deepspeed, _dtensor, _extra_state, _fsdp1, _fsdp2, _merged, _wrappers
from rdmad._errors import InvalidArgumentError
from rdmad._holders import plain_tensors

Ties = tuple[tuple[str, ...], ...]  # Groups of names that are one tensor.


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_stage(module: Any) -> bool:
    """Whether transformers has cut the model into pipeline stages, and left this rank one stage."""
    return getattr(_wrappers.unwrapped(module), "_pp_stage", None) is not None


def is_plain(module: Any) -> bool:
    """Whether this module, ignoring its children, has no custom code for saving or loading."""
    return not (
        isinstance(module, _fsdp1.wrapper_type())
        or _is_loader(module)
        or _any_custom(module._load_state_dict_post_hooks.values())
        or _customises_state_dict(module)
        or type(module).get_extra_state is not sys.modules["torch.nn"].Module.get_extra_state
    )


class Slot(NamedTuple):
    """Where a module keeps a tensor."""

    table: dict[str, Any]
    key: str
    tensor: Any


class Weights:
    """A module's weights at one moment. It goes stale when the module's memory moves.

    Whatever it reads of a module that `is_plain`, `Watcher` must watch.

    Args:
        for_install: Whether `load` may be called.

    Attributes:
        tensors: The weights by name, as a state dict would give them.
        slots: Where the module registers each tensor, by name, except FSDP1's parameters.
        units: The module's FSDP1 units.
        has_adapters: Whether PEFT has wrapped the module, or any of its layers.
        copies: The names in `tensors` that are not the module's own memory.
        has_loaders: Whether a class outside torch overrides how weights are loaded.
        needs_load: Whether a write to `tensors` takes effect only through `load`.
        load_may_fail: Whether `load` runs the module's own code.
    """

    def __init__(self, module: Any, *, for_install: bool = False) -> None:
        self.tensors: dict[str, Any] = {}
        self.slots: dict[str, Slot] = {}
        self.units: list[_fsdp1.Unit] = []
        self.copies: set[str] = set()
        self.has_adapters = False
        self._module = module
        self._nn = sys.modules["torch.nn"]
        self._replicators = _wrappers.replicator_types()
        self._fsdp1 = _fsdp1.wrapper_type()
        self._peft = _peft_types()
        self._zero_groups: dict[str, Any] = {}
        self._shards_by_copy = _fsdp2.shards_by_copy()
        self._flattened: dict[int, dict[str, tuple[_fsdp1.Unit, Any]]] = {}  # By module's id.
        self._unit_of: dict[str, _fsdp1.Unit] = {}
        self._trained_in_fsdp1: list[str] = []
        self._buffer_dtypes: dict[int, Any] = {}
        self._outside_fsdp1: list[tuple[str, Any]] = []
        self._replicated_at: list[tuple[str, Any]] = []
        self._setters: list[Callable[[dict[str, Any]], object]] = []  # Each takes all the values.
        self._customised_at: str | None = None
        self._has_load_hooks = False
        self._state_dict: Any = None
        self._loaders: list[tuple[str, Any]] = []  # Parents come before their descendants.

        self._visit(module, "", in_fsdp1=False)
        self.has_loaders = for_install and bool(self._loaders)
        if self.units:
            self._check_fsdp1()
        if self._customised_at is not None or (self.has_loaders and not self.units):
            self._ask_for_state_dict()
        self.needs_load = bool(self.copies) or self._has_load_hooks or self.has_loaders
        self.load_may_fail = (
            self.has_loaders
            or self._state_dict is not None
            or not self.copies <= self.slots.keys()  # Copies with no slot are extra state.
        )

    def load(self, values: dict[str, Any]) -> None:
        """Gives the module these values for `copies`, as `load_state_dict` would."""
        if self._state_dict is None:
            for setter in self._setters:
                setter(values)
            for _, loader in reversed(self._loaders):
                loader.load_state_dict(loader.state_dict())
            return
        # torch calls only the outermost `load_state_dict`, which may be a wrapper's.
        inner = [
            loader
            for _, loader in reversed(self._loaders)
            if loader is not self._module and _overrides(loader, "load_state_dict")
        ]
        state = type(self._state_dict)(
            (key, _extra_state.unflatten(self._plain(key), value, values))
            for key, value in self._state_dict.items()
        )
        if hasattr(self._state_dict, "_metadata"):
            state._metadata = self._state_dict._metadata
        self._module.load_state_dict(state)
        for loader in inner:
            loader.load_state_dict(loader.state_dict())
        if inner and _overrides(self._module, "load_state_dict"):  # It may depend on theirs.
            self._module.load_state_dict(self._module.state_dict())

    def stale_in_fsdp1(self) -> list[str]:
        return [name for name, unit in self._unit_of.items() if unit.is_stale(self.tensors[name])]

    def trained(self) -> list[str]:
        names = [name for name, slot in self.slots.items() if slot.tensor.requires_grad]
        return names + self._trained_in_fsdp1

    def ties(self) -> Ties:
        by_tensor: dict[int, list[str]] = {}
        for name, value in self.tensors.items():
            slot = self.slots.get(name)
            by_tensor.setdefault(id(slot.tensor if slot else value), []).append(name)
        return tuple([tuple(names) for names in by_tensor.values() if len(names) > 1])

    def groups_of(self, name: str) -> tuple[Any, ...]:
        """Returns the process groups along which a tensor is sharded."""
        if name in self._zero_groups:
            return (self._zero_groups[name],)
        if name in self._unit_of:
            return self._unit_of[name].groups()
        if not isinstance(value := self.tensors[name], _dtensor.dtensor_type()):
            return ()
        cuts = [
            dim for dim, placement in enumerate(value.placements) if not placement.is_replicate()
        ]
        return tuple([value.device_mesh.get_group(dim) for dim in cuts])

    def ranks(self) -> list[int]:
        """Returns the global ranks that together hold the module. Empty if it is not sharded."""
        dtensor = _dtensor.dtensor_type()
        specs = [value._spec for value in self.tensors.values() if isinstance(value, dtensor)]
        groups = [ranks for unit in self.units if (ranks := unit.ranks())]
        for group in set(self._zero_groups.values()):
            groups.append(set(sys.modules["torch.distributed"].get_process_group_ranks(group)))
        if any(not placement.is_replicate() for spec in specs for placement in spec.placements):
            meshes = {id(spec.mesh): spec.mesh for spec in specs}.values()
            groups += [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
        widest: set[int] = max(groups, key=len, default=set())
        if all(group <= widest for group in groups) and not is_stage(self._module):
            return sorted(widest)
        # Pipeline stages, or groups that cross, such as for data and for experts, span the job.
        return list(range(sys.modules["torch.distributed"].get_world_size()))

    def is_later_replica(self) -> bool:
        """Whether this rank is a data-parallel replica of a model that other ranks will push."""
        groups = [
            wrapper.seq_data_parallel_group
            if isinstance(wrapper, _deepspeed.engine_type())
            else getattr(wrapper, "process_group", None)
            for _, wrapper in self._replicated_at
        ]
        later = [group for group in groups if group is not None and group.rank() > 0]
        if not later or not (ranks := self.ranks()):
            return bool(later)
        dist = sys.modules["torch.distributed"]
        return any(dist.get_global_rank(group, 0) not in ranks for group in later)

    def _visit(self, module: Any, prefix: str, *, in_fsdp1: bool) -> None:
        if isinstance(module, self._fsdp1):
            self._enter_fsdp1(module, is_outermost=not in_fsdp1)
            in_fsdp1 = True
        elif not in_fsdp1:
            self._outside_fsdp1.append((prefix, module))
        self._note_customs(module, prefix)
        self._add_own(module, prefix, in_fsdp1)
        replicates = isinstance(module, self._replicators)
        if replicates:
            self._replicated_at.append((prefix, module))
            if isinstance(module, _deepspeed.engine_type()):
                _deepspeed.check_engine(module)
        for key, child in module._modules.items():
            if child is not None:
                is_wrapped = key in _wrappers.WORDS or (replicates and key == "module")
                self._visit(child, prefix if is_wrapped else f"{prefix}{key}.", in_fsdp1=in_fsdp1)

    def _enter_fsdp1(self, wrapper: Any, *, is_outermost: bool) -> None:
        if is_outermost:
            self._buffer_dtypes |= _fsdp1.declared_dtypes(wrapper)
        if wrapper._handle is not None:
            self.units.append(unit := _fsdp1.Unit(wrapper))
            for owner, key, boxes in unit.parameters():
                self._flattened.setdefault(id(owner), {})[key] = unit, boxes

    def _note_customs(self, module: Any, prefix: str) -> None:
        if _merged.is_merged(module):
            raise _merged.refusal(prefix[:-1])
        self.has_adapters = self.has_adapters or isinstance(module, self._peft)
        if _is_loader(module):
            self._loaders.append((prefix, module))
        if hooks := module._load_state_dict_post_hooks:  # Post-load hooks may derive state.
            self._has_load_hooks |= _any_custom(hooks.values())
        if self._customised_at is None and (self._has_load_hooks or _customises_state_dict(module)):
            self._customised_at = prefix[:-1] or type(module).__name__

    def _add_own(self, module: Any, prefix: str, in_fsdp1: bool) -> None:
        flattened = self._flattened.get(id(module), ()) if in_fsdp1 else ()
        for key in flattened:
            unit, boxes = self._flattened[id(module)][key]
            if boxes:
                self.tensors[prefix + key], self._unit_of[prefix + key] = boxes, unit
                if unit.is_trained(module, key):
                    self._trained_in_fsdp1.append(prefix + key)
        for key, parameter in module._parameters.items():
            if parameter is None or key in flattened or (in_fsdp1 and key == _fsdp1.FLAT_PARAMETER):
                continue
            if hasattr(parameter, "_fsdp_flattened"):
                raise _only_part_of_fsdp1(prefix + key)
            parameter = self._shards_by_copy.get(id(parameter), parameter)
            self.tensors[name := prefix + key] = parameter
            self.slots[name] = Slot(module._parameters, key, parameter)
            if _deepspeed.is_partitioned(parameter):
                self._add_partition(name, parameter)
        for key, buffer in module._buffers.items():
            if buffer is None or key in module._non_persistent_buffers_set:
                continue
            self.tensors[name := prefix + key] = buffer
            self.slots[name] = Slot(module._buffers, key, buffer)
            if (declared := self._buffer_dtypes.get(id(buffer), buffer.dtype)) != buffer.dtype:
                self._add_copy(name, buffer.to(declared), buffer.copy_)
        if type(module).get_extra_state is not self._nn.Module.get_extra_state:
            name, state = prefix + _extra_state.KEY, module.get_extra_state()
            if not _extra_state.is_unwanted(name, state):
                self._add_copy(name, state, module.set_extra_state)

    def _add_partition(self, name: str, parameter: Any) -> None:
        self._zero_groups[name] = parameter.ds_process_group
        self.tensors[name] = _deepspeed.boxes_of(name, parameter)
        if not self.tensors[name]:
            del self.tensors[name]

    def _add_copy(self, name: str, copy: Any, setter: Callable[[Any], object]) -> None:
        self.tensors |= (flat := _extra_state.flatten(name, copy))
        self.copies.update(flat)
        self._setters.append(lambda values: setter(_extra_state.unflatten(name, copy, values)))

    def _check_fsdp1(self) -> None:
        for prefix, loader in self._loaders if self.has_loaders else ():
            if any(
                id(m) in self._flattened or isinstance(m, self._fsdp1) for m in loader.modules()
            ):
                raise InvalidArgumentError(
                    f"{prefix[:-1] or type(loader).__name__!r} overrides how its weights are "
                    "loaded, and FSDP1 would have to gather them for that; pull into a "
                    "state_dict() that you keep, and give that to load_state_dict"
                )
        if self._customised_at is not None:
            raise InvalidArgumentError(
                f"{self._customised_at!r} has its own state_dict or load hooks, which need whole "
                "weights, and FSDP1 would have to gather them; push model.state_dict(), or pull "
                "into one that you keep and give that to load_state_dict"
            )
        # Without use_orig_params, a flattened parameter is left behind as a plain attribute.
        for prefix, module in self._outside_fsdp1:
            for key, value in vars(module).items():
                if type(value) is sys.modules["torch"].Tensor and _fsdp1.is_flattened(value):
                    raise _only_part_of_fsdp1(prefix + key)

    def _ask_for_state_dict(self) -> None:
        self._state_dict = self._module.state_dict()
        self.tensors = {
            name: tensor
            for key, value in self._state_dict.items()
            if not _extra_state.is_unwanted(key, value)
            for name, tensor in _extra_state.flatten(self._plain(key), value).items()
        }
        own = {s for name, slot in self.slots.items() for s in _storages(name, slot.tensor)}
        self.copies = {
            name for name, value in self.tensors.items() if not _storages(name, value) <= own
        }

    def _plain(self, key: str) -> str:
        name = ".".join([word for word in key.split(".") if word not in _wrappers.WORDS])
        for prefix, _ in self._replicated_at:
            if name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        return name


def _peft_types() -> tuple[Any, ...]:
    """Returns PEFT's model and layer classes, or empty tuples if PEFT is not imported."""
    layers = sys.modules.get("peft.tuners.tuners_utils")
    return getattr(sys.modules.get("peft"), "PeftModel", ()), getattr(layers, "BaseTunerLayer", ())


def _storages(name: str, value: Any) -> set[Any]:
    try:
        return {tensor.untyped_storage() for tensor in plain_tensors(name, value)}
    except InvalidArgumentError:  # It is quantised, which is fine if a hook converts it.
        return {id(value)}


def _is_loader(module: Any) -> bool:
    return _overrides(module, "load_state_dict") or _overrides(module, "_load_from_state_dict")


def _customises_state_dict(module: Any) -> bool:
    if "state_dict" in vars(module) or _overrides_state_dict(module.__class__):
        return True
    after, before = module._state_dict_hooks, module._state_dict_pre_hooks
    return bool(after or before) and _any_custom([*after.values(), *before.values()])


@functools.lru_cache(maxsize=1024)
def _overrides_state_dict(kind: Any) -> bool:
    plain = sys.modules["torch.nn"].Module
    return any(
        getattr(kind, method) is not getattr(plain, method)
        for method in ("state_dict", "_save_to_state_dict")
    )


def _overrides(module: Any, method: str) -> bool:
    return method in vars(module) or _is_defined_outside_torch(module.__class__, method)


@functools.lru_cache(maxsize=2048)
def _is_defined_outside_torch(kind: Any, method: str) -> bool:
    """Ignores torch's own loaders, such as BatchNorm's, which only convert old checkpoints."""
    functions = [vars(base)[method] for base in kind.__mro__ if method in vars(base)]
    return not all((getattr(f, "__module__", None) or "").startswith("torch.") for f in functions)


def _any_custom(hooks: Iterable[Any]) -> bool:
    """Whether any hook is the user's. torch.distributed's hooks do work that `Weights` does."""
    for hook in hooks:
        function = getattr(hook, "hook", hook)  # torch wraps some, and others are partials.
        home = getattr(getattr(function, "func", function), "__module__", None) or ""
        if not home.startswith("torch.distributed."):
            return True
    return False


def _only_part_of_fsdp1(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"tensor {name!r} belongs to an FSDP1 unit outside the module that was given; give the "
        "outermost FullyShardedDataParallel module"
    )
