"""How Megatron lays out a parameter: across tensor-parallel ranks, and fused with others.

Each function takes this rank's part, and gives the whole tensors that are in it.
"""

from typing import Any

import torch

from rdmad._errors import InvalidArgumentError
from rdmad.megatron._conversion import Peers
from rdmad.megatron._weights import Weight


def single(weight: Weight, part: Any, peers: Peers) -> list[Any]:
    return [_joined(weight, part, peers)]


def qkv(weight: Weight, part: Any, peers: Peers) -> list[Any]:
    """Splits rows that hold each KV group's Q heads, K and V in turn. Ranks may cut a group."""
    config = weight.module.config
    if getattr(config, "attention_output_gate", False):
        raise InvalidArgumentError(
            f"Megatron's attention_output_gate adds gates to {weight.name!r}, and only "
            "Megatron-Bridge knows where a checkpoint has them; install release 0.8 or later"
        )
    head, heads = config.kv_channels, config.num_attention_heads // config.num_query_groups
    return _unweave(_joined(weight, part, peers), [heads * head, head, head])


def gate_up(weight: Weight, part: Any, peers: Peers) -> list[Any]:
    """Splits each rank's gate rows from its up rows. Some kernels interleave them in blocks."""
    block = _glu_block(weight) or len(part) // 2
    return _unweave(_joined(weight, part, peers), [block, block])


def latents(weight: Weight, part: Any, peers: Peers) -> list[Any]:
    """Splits MLA's two down projections: each rank has its rows of Q's, and then of KV's."""
    config, whole = weight.module.config, _joined(weight, part, peers)
    q_rows = config.q_lora_rank * len(part) // len(whole)
    return _unweave(whole, [q_rows, len(part) - q_rows])


def _joined(weight: Weight, part: Any, peers: Peers) -> Any:
    dim = _parallel_dim(weight)
    return part if dim is None else torch.cat(peers.gather(part), dim)


def _unweave(whole: Any, rows: list[int]) -> list[Any]:
    """Separates interleaved tensors, which take turns of `rows[i]` rows each."""
    turns = whole.unflatten(0, (-1, sum(rows)))
    return [each.flatten(0, 1) for each in turns.split(rows, dim=1)]


def _parallel_dim(weight: Weight) -> int | None:
    """Goes by the layer's class, because Megatron does not always set `partition_dim`."""
    if ".layer_norm_" in weight.name:
        return None
    classes = " ".join(each.__name__ for each in type(weight.module).__mro__)
    if "ColumnParallel" in classes or "VocabParallel" in classes:
        return 0
    return 1 if "RowParallel" in classes and weight.tensor.ndim > 1 else None


def _glu_block(weight: Weight) -> int | None:
    config = weight.module.config
    if ".experts.linear_fc1." in weight.name:
        return getattr(config, "moe_mlp_glu_interleave_size", None)
    if ".shared_experts." in weight.name and getattr(
        config, "use_grouped_gemm_for_shared_expert", False
    ):
        return getattr(config, "moe_shared_expert_glu_interleave_size", None)
    return None
