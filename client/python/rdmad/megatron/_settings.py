"""Refuses a model whose tensors would fit the checkpoint, but mean something else there."""

from typing import Any

from rdmad._errors import InvalidArgumentError
from rdmad.megatron._stage import Stage
from rdmad.megatron._target import Target

# Megatron's settings, each with its harmless value and what it does otherwise.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "fp8_param": (False, "keeps only quantised parameters"),
    "fp4_param": (False, "keeps only quantised parameters"),
    "gtp_weight_remat_size": (1, "cuts each tensor-parallel share again"),
    "expert_gtp_weight_remat_size": (1, "cuts each expert's share again"),
    "use_grouped_gemm_for_dense_mlp": (False, "leaves the order of gate and up to the kernel"),
    "use_mup": (False, "scales the embedding and the logits outside the weights"),
}


def check(stage: Stage, target: Target) -> None:
    for setting, (harmless, effect) in _UNSUPPORTED.items():
        if (value := getattr(stage.config, setting, None)) not in (None, harmless):
            raise InvalidArgumentError(
                f"Megatron's {setting}={value} {effect}, which is not supported; train without "
                "it, or export the weights and push them by name"
            )
    for setting, (value, wanted) in _shared_settings(stage, target).items():
        if wanted is not None and value != wanted:
            raise InvalidArgumentError(
                f"Megatron's {setting} is {value}, and the {target.config.architectures[0]} that "
                f"hf_config describes needs {wanted}; give the configuration of the model that is "
                "being trained, or change the setting"
            )


def _shared_settings(stage: Stage, target: Target) -> dict[str, tuple[Any, Any]]:
    """Returns each setting's value in Megatron, and in the checkpoint if it has one."""
    ours, theirs = stage.config, target.config

    def first(*fields: str) -> Any:
        return next(filter(None, (getattr(theirs, field, None) for field in fields)), None)

    settings = {
        "num_layers": (ours.num_layers, theirs.num_hidden_layers),
        "num_attention_heads": (ours.num_attention_heads, first("num_attention_heads")),
        "num_moe_experts": (
            ours.num_moe_experts,
            first("n_routed_experts", "num_local_experts", "num_experts"),
        ),
        "share_embeddings_and_output_weights": (
            stage.models[0].share_embeddings_and_output_weights,
            bool(first("tie_word_embeddings")),
        ),
        "layernorm_zero_centered_gamma": (
            ours.layernorm_zero_centered_gamma,
            target.has_zero_centred_norms,
        ),
    }
    if not ours.multi_latent_attention:
        return settings | {
            "num_query_groups": (ours.num_query_groups, first("num_key_value_heads")),
            "rotary_interleaved": (ours.rotary_interleaved, target.has_interleaved_rotary),
        }
    # MLA takes its rotary channels in neighbouring pairs, and then sorts them into halves.
    return settings | {
        "rotary_interleaved": (ours.rotary_interleaved, False),
        "qk_head_dim": (ours.qk_head_dim, first("qk_nope_head_dim")),
        "v_head_dim": (ours.v_head_dim, first("v_head_dim")),
        "rope_interleave, which MLA fixes,": (True, getattr(theirs, "rope_interleave", None)),
    }
