"""The modules that only wrap a model, and the plain model within."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rdmad import _deepspeed

# The names under which torch.compile, activation checkpointing and FSDP1 keep what they wrap.
WORDS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def replicator_types() -> tuple[Any, ...]:
    """The wrappers that keep their model as `module`."""
    nn = sys.modules["torch.nn"]
    return nn.parallel.DistributedDataParallel, nn.DataParallel, _deepspeed.engine_type()


def unwrapped(module: Any) -> Any:
    while True:
        if isinstance(module, replicator_types()):
            module = module._modules["module"]
        elif words := WORDS.intersection(module._modules):
            module = module._modules[min(words)]
        else:
            return module


def plain_class(module: Any) -> Any:
    """Returns the module's class from before `fully_shard` or `replicate` mixed theirs in."""
    mro = type(module).__mro__
    return next(kind for kind in mro if not kind.__module__.startswith("torch.distributed."))


def plain_copy(
    module: Any, tensors: Mapping[str, Any], unwrap: Callable[[Any], Any] = unwrapped
) -> Any:
    """Returns a copy of the module with no wrappers, holding `tensors` as its weights.

    A library's own code can then run on a sharded model's copy, and cannot change the model.
    """
    nn = sys.modules["torch.nn"]
    by_owner: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        owner, dot, key = name.rpartition(".")
        by_owner.setdefault(owner + dot, {})[key] = tensor
    parameters: dict[int, Any] = {}  # By the tensor's id, so that ties are kept.

    def visit(module: Any, prefix: str) -> Any:
        module, own = unwrap(module), by_owner.get(prefix, {})
        twin = object.__new__(plain_class(module))
        for key, value in vars(module).items():
            if key not in own:  # FSDP1 leaves parameters behind as attributes.
                vars(twin)[key] = copy.copy(value) if type(value) in (dict, list, set) else value
        vars(twin).update(
            _parameters={key: None for key, value in module._parameters.items() if value is None},
            _buffers=dict(module._buffers),
            _modules={
                key: None if child is None else visit(child, f"{prefix}{key}.")
                for key, child in module._modules.items()
            },
        )
        for key, tensor in own.items():
            if key in module._buffers:
                twin._buffers[key] = tensor
            else:
                parameter = nn.Parameter(tensor, requires_grad=False)
                twin._parameters[key] = parameters.setdefault(id(tensor), parameter)
        return twin

    return visit(module, "")
