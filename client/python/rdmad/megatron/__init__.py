"""Pushes a Megatron-Core model under the names and layouts of its transformers checkpoint.

    client.push("policy", rdmad.megatron.shards(chunks, hf_config), version=step)

docs/trainers.md is the guide.
"""

from collections.abc import Sequence
from typing import Any

from rdmad._checkpoint import Source

__all__ = ["shards"]


def shards(chunks: Any, hf_config: Any, *, leave_out: Sequence[str] = ()) -> Source:
    """What this rank holds of the checkpoint, for `push` or `verify`, as views of its parameters.

    Every rank of the model pushes, and none needs `rank=` or `world_size=`. Nothing is gathered,
    and data-parallel replicas divide the tensors between them. The result follows the model, so it
    may be kept from step to step.

    Megatron-Bridge's mappings are used if its release 0.8 or later is installed, and knows the
    architecture. Otherwise the checkpoint must be named as Llama's, Qwen's, Mixtral's or
    DeepSeek-V3's is. A parameter that has no place in the checkpoint is an error, and so is a place
    that nothing fills.

    Args:
        chunks: The `GPTModel`, or the list of this rank's virtual-pipeline chunks. Leave Megatron's
            `DistributedDataParallel` on them, since it knows whether they are up to date.
        hf_config: The transformers configuration of the same model. For an architecture that
            `AutoModelForCausalLM` does not build, give a model, which may be on the meta device.
        leave_out: Patterns of Megatron's names that the checkpoint does without, such as "mtp.*".
    """
    from rdmad.megatron._source import MegatronSource

    return MegatronSource(chunks, hf_config, leave_out)
