"""Tiny Megatron-Core models, each beside the transformers configuration of the same function."""

import dataclasses

import torch
import transformers

VOCABULARY = 100
TOKENS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(frozen=True)
class Model:
    theirs: dict  # For transformers.
    ours: dict  # For Megatron's TransformerConfig.
    unchecked: dict = dataclasses.field(default_factory=dict)  # Its checks of these need a GPU.
    has_engine_layers: bool = False
    padded_vocabulary: int = 128

    def but(self, theirs=None, **ours):
        return dataclasses.replace(self, theirs=self.theirs | (theirs or {}), ours=self.ours | ours)

    def on(self, tp=1, pp=1, vpp=None, ep=1, etp=None, cp=1):
        return self.but(
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=vpp,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=etp or tp,
            context_parallel_size=cp,
        )

    def with_engine_layers(self, **unchecked):
        return dataclasses.replace(self, has_engine_layers=True, unchecked=unchecked)

    def hf_config(self):
        return transformers.AutoConfig.for_model(**self.theirs)


LLAMA = Model(
    {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "pad_token_id": None,
    },
    {
        "num_layers": 4,
        "hidden_size": 64,
        "ffn_hidden_size": 96,
        "num_attention_heads": 8,
        "num_query_groups": 4,
        "kv_channels": 8,
        "normalization": "RMSNorm",
        "layernorm_epsilon": 1e-6,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "pipeline_dtype": torch.float32,
        "use_cpu_initialization": True,
        "transformer_impl": "local",
    },
).on()
QWEN2 = LLAMA.but({"model_type": "qwen2"}, add_qkv_bias=True)
QWEN3 = LLAMA.but({"model_type": "qwen3", "head_dim": 16}, qk_layernorm=True, kv_channels=16)

_EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 32, "moe_grouped_gemm": False}
_THEIR_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
MIXTRAL = LLAMA.but(
    {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 32}, **_EXPERTS
)
QWEN3_MOE = QWEN3.but({"model_type": "qwen3_moe", "num_experts": 4} | _THEIR_EXPERTS, **_EXPERTS)
QWEN2_MOE = QWEN2.but(
    {"model_type": "qwen2_moe", "num_experts": 4, "shared_expert_intermediate_size": 48}
    | _THEIR_EXPERTS,
    moe_shared_expert_intermediate_size=48,
    moe_shared_expert_gate=True,
    **_EXPERTS,
)
DEEPSEEK_V3 = LLAMA.but(
    {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 8,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 0,
    }
    | _THEIR_EXPERTS,
    multi_latent_attention=True,
    num_query_groups=8,
    q_lora_rank=24,
    kv_lora_rank=16,
    qk_head_dim=12,
    qk_pos_emb_head_dim=8,
    v_head_dim=10,
    qk_layernorm=True,
    rope_type="rope",
    rotary_scaling_factor=1.0,
    moe_layer_freq=[0, 1, 1, 1],
    moe_shared_expert_intermediate_size=32,
    moe_router_score_function="sigmoid",
    moe_router_enable_expert_bias=True,
    moe_router_topk_scaling_factor=2.5,
    **_EXPERTS,
)
MINIMAX_M2 = MIXTRAL.but(
    {"model_type": "minimax_m2", "num_experts_per_tok": 2, "bos_token_id": 0, "eos_token_id": 0},
    qk_layernorm=True,
    moe_router_score_function="sigmoid",
    moe_router_enable_expert_bias=True,
)
