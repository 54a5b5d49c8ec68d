"""Megatron's names, and the names that checkpoints commonly have for the same tensors."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from rdmad.megatron import _layouts
from rdmad.megatron._conversion import Conversion, Peers
from rdmad.megatron._weights import Weight

_Layout = Callable[[Weight, Any, Peers], list[Any]]

_NAME = re.compile(r"(?:decoder\.layers\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<leaf>\D+)\d*")

# Transformer Engine keeps these norms in the linear layer that follows them.
_FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "self_attention.linear_qkv_down_proj": "input_layernorm",
    "self_attention.linear_q_up_proj": "self_attention.q_layernorm",
    "self_attention.linear_kv_up_proj": "self_attention.kv_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}

# Tensors whose last word is not `weight` or `bias` in both Megatron and the checkpoint.
_OTHER_LEAVES = {
    ("mlp.router", "expert_bias"): ("mlp.router", "e_score_correction_bias"),
    ("mlp.shared_experts", "gate_weight"): ("mlp.shared_experts.gate", "weight"),
}

# For each of Megatron's modules, the checkpoint spellings to try. A fused module's spelling lists
# several of the checkpoint's modules, separated by spaces.
_MODULES = {
    "embedding.word_embeddings": ["model.embed_tokens"],
    "decoder.final_layernorm": ["model.norm"],
    "output_layer": ["lm_head"],
    # The rest are within a layer.
    "input_layernorm": ["input_layernorm"],
    "pre_mlp_layernorm": ["post_attention_layernorm"],
    "self_attention.linear_qkv": ["self_attn.q_proj self_attn.k_proj self_attn.v_proj"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "self_attention.q_layernorm": ["self_attn.q_norm", "self_attn.q_a_layernorm"],
    "self_attention.k_layernorm": ["self_attn.k_norm"],
    "self_attention.kv_layernorm": ["self_attn.kv_a_layernorm"],
    "self_attention.linear_q_proj": ["self_attn.q_proj"],
    "self_attention.linear_q_down_proj": ["self_attn.q_a_proj"],
    "self_attention.linear_q_up_proj": ["self_attn.q_b_proj"],
    "self_attention.linear_kv_down_proj": ["self_attn.kv_a_proj_with_mqa"],
    "self_attention.linear_kv_up_proj": ["self_attn.kv_b_proj"],
    "self_attention.linear_qkv_down_proj": ["self_attn.q_a_proj self_attn.kv_a_proj_with_mqa"],
    "mlp.linear_fc1": ["mlp.gate_proj mlp.up_proj"],
    "mlp.linear_fc2": ["mlp.down_proj"],
    "mlp.router": ["mlp.gate", "block_sparse_moe.gate"],
    "mlp.experts.linear_fc1": [
        "mlp.experts.{expert}.gate_proj mlp.experts.{expert}.up_proj",
        "block_sparse_moe.experts.{expert}.w1 block_sparse_moe.experts.{expert}.w3",
    ],
    "mlp.experts.linear_fc2": [
        "mlp.experts.{expert}.down_proj",
        "block_sparse_moe.experts.{expert}.w2",
    ],
    "mlp.shared_experts.linear_fc1": [
        "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
        "mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
    ],
    "mlp.shared_experts.linear_fc2": [
        "mlp.shared_experts.down_proj",
        "mlp.shared_expert.down_proj",
    ],
    "mlp.shared_experts.gate": ["mlp.shared_expert_gate"],
}

_FUSED: dict[str, _Layout] = {
    "linear_qkv": _layouts.qkv,
    "linear_fc1": _layouts.gate_up,
    "linear_qkv_down_proj": _layouts.latents,
}


def conversions(weight: Weight) -> Iterator[Conversion]:
    """Yields a conversion for each spelling. At most one fits a given checkpoint."""
    parts = _NAME.fullmatch(weight.name)
    if parts is None:
        return
    module, leaf = re.sub(r"local_experts\.\d+\.", "", parts["module"]), parts["leaf"]
    if leaf.startswith("layer_norm_") and module in _FUSED_NORMS:
        module, leaf = _FUSED_NORMS[module], leaf.removeprefix("layer_norm_")
    module, leaf = _OTHER_LEAVES.get((module, leaf), (module, leaf))
    layout = _FUSED.get(module.rpartition(".")[2], _layouts.single)
    prefix = f"model.layers.{parts['layer']}." if parts["layer"] else ""
    for spelling in _MODULES.get(module, ()):
        names = [f"{prefix}{each}.{leaf}" for each in spelling.format(expert=weight.expert).split()]
        yield Conversion(names, functools.partial(_run, layout, weight, names))


def _run(
    layout: _Layout, weight: Weight, names: list[str], part: Any, peers: Peers
) -> dict[str, Any]:
    return dict(zip(names, layout(weight, part, peers), strict=True))
