"""The copies that `fully_shard` computes with, beside the shards that hold the weights.

A group of parameters may stay gathered after a forward pass, as the root's does by default. Its
modules then hold the copies, and later passes do not read the shards.
"""

import sys
from collections.abc import Container, Iterator
from typing import Any

from rdmad import _subclasses
from rdmad._frameworks import same_bits


def live_groups() -> list[Any]:
    """Returns every parameter group in this process.

    A dict or submodule does not lead to its own.
    """
    sharded_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    registry = sys.modules.get("torch.distributed._composable_state")
    groups = {}
    for module in list(getattr(registry, "_module_state_mapping", ())):
        if isinstance(module, sharded_module):
            state = module._get_fsdp_state()
            several = getattr(state, "_fsdp_param_groups", None)
            for group in [state._fsdp_param_group] if several is None else several:
                if group is not None:
                    groups[id(group)] = group
    return list(groups.values())


def shards_by_copy() -> dict[int, Any]:
    """Maps the id of each gathered copy that a module now holds to its sharded parameter."""
    return {
        id(_registered(parameter)): parameter.sharded_param
        for group in live_groups()
        if not group.is_sharded
        for parameter in group.fsdp_params
    }


def gathered_storages() -> Iterator[Any]:
    """Yields the storages of the gathered copies. A write there is lost at the next reshard."""
    for group in live_groups():
        for parameter in group.fsdp_params:
            for copy in parameter.all_gather_outputs:
                yield copy.untyped_storage()
            if (copy := getattr(parameter, "_sharded_post_forward_param_data", None)) is not None:
                yield copy.untyped_storage()


def refresh(written: Container[Any]) -> None:
    """Makes the next forward pass gather from the shards in the `written` storages (CURRENT).

    This starts no collective.
    """
    for group in live_groups():
        if any(_storage(parameter) in written for parameter in group.fsdp_params):
            _reshard(group)


def stale_storages(asked: Container[Any]) -> set[Any]:
    """Returns the storages whose shards differ from the copy that the next forward pass would use.

    A copy that cannot be compared is resharded. The others are left, because ranks hang unless they
    agree on what is gathered.
    """
    stale = set()
    for group in live_groups():
        parameters = [p for p in group.fsdp_params if _storage(p) in asked]
        if not parameters:
            continue
        group.wait_for_unshard()
        if group.is_unsharded and not any(map(_is_gathered_its_own_way, parameters)):
            stale |= {_storage(p) for p in parameters if not _matches_copy(p)}
        elif not group.is_sharded:
            _reshard(group)
    return stale


def _reshard(group: Any) -> None:
    group.wait_for_unshard()  # A prefetch that is under way holds the old weights too.
    group._to_sharded()
    for parameter in group.fsdp_params:
        local = parameter.sharded_param._local_tensor
        if _subclasses.is_wrapper(local):
            _subclasses.forget_derived(local)
        elif local.untyped_storage() is not parameter._sharded_param_data.untyped_storage():
            parameter.reset_sharded_param()  # The parameter was moved without FSDP's knowledge.


def _registered(parameter: Any) -> Any:
    return getattr(parameter._module_info.module, parameter._module_info.param_name)


def _storage(parameter: Any) -> Any:
    local = parameter.sharded_param._local_tensor
    while _subclasses.is_wrapper(local):  # Accept any wrapper: it may be another model's.
        local = getattr(local, local.__tensor_flatten__()[0][0])
    return local.untyped_storage()


def _is_gathered_its_own_way(parameter: Any) -> bool:
    return _subclasses.is_wrapper(parameter.sharded_param._local_tensor)


def _matches_copy(parameter: Any) -> bool:
    shard, copy = parameter.sharded_param._local_tensor, _registered(parameter)
    if shard.numel() == 0:
        return True
    ranks = parameter.mesh_info
    copy = getattr(copy, "_local_tensor", copy).detach()  # A DTensor, with tensor parallelism.
    if copy.shape != shard.shape:
        copy = copy.chunk(ranks.shard_mesh_size, parameter.fsdp_placement.dim)[
            ranks.shard_mesh_rank
        ]
    return same_bits(copy, shard.to(copy))
