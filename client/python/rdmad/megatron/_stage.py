"""One rank's chunks of a Megatron model, and that rank's place among the others."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rdmad._errors import FailedPreconditionError, InvalidArgumentError


class Place(NamedTuple):
    """A rank's position in one of Megatron's process groups."""

    rank: int
    size: int


class Stage:
    """The model chunks on one rank. No method sends a message.

    Attributes:
        models: The chunks, without their wrappers.
        config: Their `TransformerConfig`.
    """

    def __init__(self, chunks: Any) -> None:
        given = list(chunks) if isinstance(chunks, list | tuple | torch.nn.ModuleList) else [chunks]
        self._nests = [list(_peel(chunk)) for chunk in given]
        self.models = [nest[-1] for nest in self._nests]
        if not given or not all(hasattr(model, "pg_collection") for model in self.models):
            raise InvalidArgumentError(_not_a_model(chunks))
        self.config = self.models[0].config
        wanted = self.config.virtual_pipeline_model_parallel_size or 1
        if not len(given) == len(set(self.models)) == wanted:
            raise InvalidArgumentError(
                f"the model has {wanted} virtual-pipeline chunks on each rank, and "
                f"{len(set(self.models))} different ones were given in a list of {len(given)}; "
                "give each of this rank's chunks once"
            )

    def place(self, group: str) -> Place:
        """Returns this rank's place in `group`, a field of Megatron's `ProcessGroupCollection`."""
        return Place(self._group(group).rank(), self._group(group).size())

    def ranks(self) -> list[int]:
        """Returns the global ranks of the whole model, which may be fewer than the job's."""
        axes = [
            torch.distributed.get_process_group_ranks(self._group(group))
            for group in ("tp", "pp", "dp_cp")
        ]
        if (size := math.prod(map(len, axes))) == torch.distributed.get_world_size():
            return list(range(size))
        own = torch.distributed.get_rank()  # Megatron lays ranks out as a grid, with even steps.
        return sorted(sum(corner) - 2 * own for corner in itertools.product(*axes))

    def layer_numbers(self) -> set[int]:
        """Returns the numbers of this rank's layers in the whole model, from 0."""
        return {layer.layer_number - 1 for model in self.models for layer in model.decoder.layers}

    def experts(self) -> range:
        """Returns the numbers of the experts that this rank has in each layer."""
        if not self.config.num_moe_experts:
            return range(0)
        rank, size = self.place("ep")
        count = self.config.num_moe_experts // size
        return range(rank * count, (rank + 1) * count)

    def check_gathered(self) -> None:
        """Raises if a gather of the parameters is pending.

        With `overlap_param_gather`, a step updates only this replica's part of each parameter. The
        rest is stale until the next forward pass.
        """
        for nest in self._nests:
            ddp = next((wrapper for wrapper in nest if hasattr(wrapper, "bucket_groups")), None)
            if ddp is None and _gathers_late(nest[-1]):
                raise InvalidArgumentError(
                    "the model uses overlap_param_gather, and only its DistributedDataParallel "
                    "knows whether the parameters are up to date; give the chunks with that wrapper"
                )
            groups = ddp.bucket_groups + ddp.expert_parallel_bucket_groups if ddp else []
            if any(map(_is_pending, groups)):
                raise FailedPreconditionError(
                    "overlap_param_gather has not gathered the parameters yet, so part of each may "
                    "be from before the last optimizer step; first call "
                    "start_param_sync(force_sync=True) on each chunk, on every rank"
                )

    def _group(self, name: str) -> Any:
        if (group := getattr(self.models[0].pg_collection, name, None)) is None:
            raise InvalidArgumentError(
                f"the model's pg_collection has no {name!r} group, so this rank's share is not "
                "known; build the model with one"
            )
        return group


def _peel(chunk: Any) -> Iterator[Any]:
    """Yields each wrapper, from the outermost, and then the model."""
    yield chunk
    if isinstance(inner := getattr(chunk, "module", None), torch.nn.Module):
        yield from _peel(inner)
    elif not hasattr(getattr(chunk, "decoder", None), "layers"):
        raise InvalidArgumentError(_not_a_model(chunk))


def _not_a_model(given: Any) -> str:
    return (
        f"a {type(given).__name__} was given in place of a Megatron-Core language model; give the "
        "GPTModel of release 0.16 or later, or the list of this rank's chunks"
    )


def _gathers_late(model: Any) -> bool:
    """Whether the model has the hooks that DistributedDataParallel adds for a late gather."""
    hooks = [getattr(hook, "__qualname__", "") for hook in model._forward_pre_hooks.values()]
    return any(hook.startswith("DistributedDataParallel.") for hook in hooks) or any(
        hasattr(parameter, "_ensure_param_ready_callback") for parameter in model.parameters()
    )


def _is_pending(group: Any) -> bool:
    return (
        group.ddp_config.overlap_param_gather
        and getattr(group, "param_sync_via_bucket_group", True)  # Else the optimizer gathers.
        and group.intra_distributed_optimizer_instance_size > 1
        and not (group.param_gather_dispatched and group.param_gather_handle is None)
    )
