"""Pushes a Megatron-Core model under the names and layouts of its transformers checkpoint.

    client.push("policy", rdmad.megatron.shards(chunks, hf_config), version=step)

docs/trainers.md is the guide.
"""

from collections.abc import Sequence
from typing import Any

from rdmad._checkpoint import Source

__all__ = ["shards"]


def shards(chunks: Any, hf_config: Any, *, leave_out: Sequence[str] = ()) -> Source:
    """Returns this rank's part of the checkpoint, as views of its parameters.

    Pass the result to `push` or `verify`. Every rank of the model must push, and none needs `rank=`
    or `world_size=`. Nothing is gathered, and data-parallel replicas divide the tensors between
    them. The result reads the model at each use, so you may keep it from step to step.

    Megatron-Bridge's mappings are used if release 0.8 or later is installed and knows the
    architecture. Otherwise the checkpoint must use the names of Llama, Qwen, Mixtral or
    DeepSeek-V3. A parameter that has no place in the checkpoint is an error, and so is a tensor of
    the checkpoint that no parameter fills.

    Args:
        chunks: The `GPTModel`, or the list of this rank's virtual-pipeline chunks. Keep Megatron's
            `DistributedDataParallel` wrapper on them, because it knows whether the parameters are
            up to date.
        hf_config: The transformers configuration of the same model. For an architecture that
            `AutoModelForCausalLM` does not build, give a model, which may be on the meta device.
        leave_out: Patterns of Megatron's names to leave out of the checkpoint, such as "mtp.*".
    """
    from rdmad.megatron._source import MegatronSource

    return MegatronSource(chunks, hf_config, leave_out)
