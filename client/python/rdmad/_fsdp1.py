"""The weights of a FullyShardedDataParallel module, as this rank holds them.

FSDP1 flattens a unit's parameters into one buffer, and gives each rank a range of it. FSDP1's own
state dicts gather and copy. This module instead names the parts of the range in place, with no
collective.
"""

import sys
from collections.abc import Iterator
from typing import Any

from rdmad import _flat_range
from rdmad._errors import InvalidArgumentError
from rdmad._frameworks import same_bits
from rdmad._shard import Replica, Shard

FLAT_PARAMETER = "_flat_param"
_GATHERED_COPIES = ("_full_param_padded", "_full_prec_full_param_padded")


def wrapper_type() -> Any:
    """Returns the class, or an empty tuple if it is not imported. Either suits `isinstance`."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())


def is_flattened(tensor: Any) -> bool:
    """Whether FSDP1 manages this parameter, or the parameter that this is a view of."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor._base, "_fsdp_flattened")


def declared_dtypes(wrapper: Any) -> dict[int, Any]:
    """Returns, by id, the dtypes that buffers had before mixed precision cast them in place."""
    if wrapper.mixed_precision.buffer_dtype is None:
        return {}
    clean = sys.modules["torch.distributed.fsdp._common_utils"].clean_tensor_name
    declared = wrapper._buffer_name_to_orig_dtype
    return {id(b): declared.get(clean(name), b.dtype) for name, b in wrapper.named_buffers()}


class Unit:
    """One wrapper's flat parameter, as it is at this moment."""

    def __init__(self, wrapper: Any) -> None:
        self._handle = handle = wrapper._handle
        self._flat = flat = handle.flat_param
        if handle._training_state.name == "SUMMON_FULL_PARAMS":
            raise InvalidArgumentError(
                "the module is inside FSDP.summon_full_params, where its shards are not what it "
                "computes with; make this call outside that block"
            )
        if any(extension is not None for extension in flat._param_extensions):
            raise InvalidArgumentError(
                "the module has tensor parallelism inside FSDP1, whose shards rdmad cannot place; "
                "use fully_shard, or go through a SHARDED_STATE_DICT and load_state_dict"
            )
        self._across = getattr(wrapper, "_inter_node_pg", None)  # The replica group of HSDP.
        self._adopt_replaced_parameters()
        resting = getattr(flat, "_local_shard", flat)  # Set by the first forward pass.
        is_at_rest = flat.shape == resting.shape and not handle._prefetched
        self.shard = (flat if is_at_rest else resting).detach()

    def ranks(self) -> set[int]:
        """Returns the global ranks that share the unit. Empty if each rank holds all of it."""
        if not self._handle.uses_sharded_strategy:
            return set()
        ranks_of = sys.modules["torch.distributed"].get_process_group_ranks
        within = ranks_of(self._handle.process_group)
        if self._across is None:
            return set(within)
        own = within[self._handle.rank]  # The two groups are a row and a column of a grid.
        return {row + column - own for row in within for column in ranks_of(self._across)}

    def groups(self) -> tuple[Any, ...]:
        """Returns the process group that the unit is sharded over, or nothing if it is not."""
        return (self._handle.process_group,) if self._handle.uses_sharded_strategy else ()

    def parameters(self) -> Iterator[tuple[Any, str, list[Shard]]]:
        """Yields each parameter's module, its name there, and this rank's boxes.

        Ties share boxes.
        """
        flat = self._flat
        kind = Replica if self._across is not None and self._across.rank() else Shard
        boxes = {}
        for index, (name, module, _) in enumerate(flat._param_infos):
            boxes[id(module), name] = self._boxes(index, kind)
            yield module, name, boxes[id(module), name]
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            yield module, name, boxes[id(first_module), first_name]

    def is_trained(self, module: Any, key: str) -> bool:
        """Without `use_orig_params`, a unit is trained or frozen as a whole."""
        parameter = getattr(module, key) if self._handle._use_orig_params else self._flat
        return bool(parameter.requires_grad)

    def is_stale(self, boxes: list[Shard]) -> bool:
        """Whether the next forward pass would use a gathered copy that differs in these boxes."""
        start = self._handle.rank * self.shard.numel() - self.shard.storage_offset()
        for gathered in self._gathered():
            for view in (box.tensor for box in boxes):
                used = gathered.as_strided(view.shape, view.stride(), start + view.storage_offset())
                if not same_bits(used, view.to(used)):
                    return True
        return False

    def refresh(self) -> None:
        """Makes the next forward pass gather from the shard, which was just written (CURRENT)."""
        handle, resting = self._handle, getattr(self._flat, "_local_shard", None)
        if resting is None:
            return
        if resting.data_ptr() != self.shard.data_ptr():  # After a move, FSDP reads both tensors.
            resting.copy_(self.shard)
        if handle._prefetched or handle._skipped_use_sharded_views:
            handle.reshard(False)
            handle._prefetched = False
        for gathered in self._gathered():  # FSDP gathers again only if the copies have no memory.
            if gathered.is_cuda:
                gathered.record_stream(sys.modules["torch"].cuda.current_stream(gathered.device))
            gathered.untyped_storage().resize_(0)

    def _gathered(self) -> list[Any]:
        copies = [getattr(self._flat, name, None) for name in _GATHERED_COPIES]
        return [copy for copy in copies if copy is not None and copy.untyped_storage().nbytes()]

    def _adopt_replaced_parameters(self) -> None:
        """Copies replaced parameters into the flat parameter.

        Otherwise the next forward pass would do that, and undo an install.
        """
        handle, flat = self._handle, self._flat
        if not handle._use_orig_params or handle._prefetched or handle._skipped_use_sharded_views:
            return
        storage = flat.untyped_storage()
        current = (getattr(module, name) for name, module, _ in flat._param_infos)
        if any(p.numel() and p.untyped_storage() is not storage for p in current):
            handle._writeback_orig_params()
            handle._use_sharded_views()

    def _boxes(self, index: int, kind: type[Shard]) -> list[Shard]:
        flat = self._flat
        shape, held = tuple(flat._shapes[index]), flat._shard_param_infos[index]
        if not held.in_shard or not held.numel_in_shard:
            return _flat_range.boxes_of(self.shard, shape, range(0), kind=kind)
        first = held.intra_param_start_idx
        is_row_major = not hasattr(flat, "_contiguities") or flat._contiguities[index]
        strides = None if is_row_major else tuple(flat._strides[index])
        elements = range(first, first + held.numel_in_shard)
        own = self.shard[held.offset_in_shard :]
        return _flat_range.boxes_of(own, shape, elements, strides, kind)
