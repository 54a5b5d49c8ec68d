"""DeepSpeed's engine, and the range of each flattened parameter that ZeRO-3 gives a rank."""

import math
import sys
from typing import Any

from rdmad import _flat_range
from rdmad._errors import InvalidArgumentError
from rdmad._shard import Shard


def engine_type() -> Any:
    """Returns the class, or an empty tuple if it is not imported. Either suits `isinstance`."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())


def check_engine(engine: Any) -> None:
    """Refuses the kinds of parallelism whose partial tensors look whole."""
    for is_used, what in (
        (engine.pipeline_parallelism, "pipeline parallelism"),
        (engine.mp_world_size > 1, "tensor parallelism"),
        (engine.has_moe_layers, "its own MoE layers"),
    ):
        if is_used:
            raise InvalidArgumentError(
                f"the DeepSpeed engine uses {what}, whose parts rdmad cannot place; use ZeRO "
                "alone, or give the tensors by name, each as an rdmad.Shard"
            )


def is_partitioned(parameter: Any) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def boxes_of(name: str, parameter: Any) -> list[Shard]:
    """Returns views of this rank's partition, which the optimiser updates, without padding."""
    partition, shape = parameter.ds_tensor, tuple(parameter.ds_shape)
    if partition.status.name != "AVAILABLE":
        raise InvalidArgumentError(
            f"tensor {name!r} has been swapped out by DeepSpeed; set offload_param's device to "
            "cpu, not nvme"
        )
    if partition.is_floating_point() != parameter.is_floating_point():
        raise InvalidArgumentError(
            f"tensor {name!r} is held quantised by DeepSpeed; turn off "
            "zero_quantized_nontrainable_weights"
        )
    first = partition.ds_numel * parameter.ds_process_group.rank()
    held = range(math.prod(shape))[first : first + partition.ds_numel]
    return _flat_range.boxes_of(partition.detach(), shape, held)
