"""Tiny models of real architectures. checkpoints.py gives them weights and saves them.

Every size divides between two ranks, in whole FP8 blocks where a model has those. The vocabulary
is one that the engines pad.
"""

import dataclasses

SPECIAL_TOKENS = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
SPECIAL_TOKENS += ["<|video_pad|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 1000


@dataclasses.dataclass(frozen=True)
class Model:
    config: dict  # Its config.json.
    has_experts: bool = False
    has_lone_kv_scale: bool = False  # As older FP8 checkpoints have, for both keys and values.
    has_transposed_experts: bool = False  # As it is published, and not as transformers saves it.

    def but(self, **changes):
        return dataclasses.replace(self, config=self.config | changes)


_SIZES = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 384,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def _config(architecture, model_type, **fields):
    return {"architectures": [architecture], "model_type": model_type} | _SIZES | fields


def _fp8(**fields):
    return {"quant_method": "fp8", "fmt": "e4m3"} | fields


_BLOCK_FP8 = _fp8(activation_scheme="dynamic", weight_block_size=[128, 128])
_ROUTERS = {"modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in (0, 1)]}
_STATIC_FP8 = _fp8(activation_scheme="static", ignored_layers=["lm_head"])

_QWEN3 = Model(_config("Qwen3ForCausalLM", "qwen3"))
_QWEN3_MOE = Model(
    _config(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        norm_topk_prob=True,
    ),
    has_experts=True,
)
_MIXTRAL = Model(
    _config(
        "MixtralForCausalLM", "mixtral", head_dim=96, num_local_experts=4, num_experts_per_tok=2
    ),
    has_experts=True,
)
_DEEPSEEK_V3 = Model(
    _config(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        num_key_value_heads=4,
        head_dim=64,
        q_lora_rank=256,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        first_k_dense_replace=1,
        moe_layer_freq=1,
        moe_intermediate_size=256,
        n_routed_experts=8,
        n_shared_experts=1,
        n_group=2,
        topk_group=1,
        num_experts_per_tok=2,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        num_nextn_predict_layers=0,
    ),
    has_experts=True,
)
_GPT_OSS = Model(
    _config(
        "GptOssForCausalLM",
        "gpt_oss",
        head_dim=64,
        intermediate_size=256,
        num_local_experts=4,
        num_experts_per_tok=2,
        max_position_embeddings=131072,
    ),
    has_experts=True,
)
_GEMMA4 = Model(
    _config(
        "Gemma4ForCausalLM",
        "gemma4_text",
        head_dim=64,
        global_head_dim=128,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=128,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=32,
        tie_word_embeddings=True,
    )
)
_QWEN3_VL = Model(
    {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "vision_start_token_id": SPECIAL_TOKENS.index("<|vision_start|>"),
        "vision_end_token_id": SPECIAL_TOKENS.index("<|vision_end|>"),
        "image_token_id": SPECIAL_TOKENS.index("<|image_pad|>"),
        "video_token_id": SPECIAL_TOKENS.index("<|video_pad|>"),
        "text_config": _SIZES
        | {
            "model_type": "qwen3_vl_text",
            "rope_theta": 5000000,
            "rope_scaling": {
                "rope_type": "default",
                "mrope_interleaved": True,
                "mrope_section": [24, 20, 20],
            },
        },
        "vision_config": {
            "depth": 2,
            "hidden_size": 128,
            "intermediate_size": 192,
            "num_heads": 2,
            "patch_size": 4,
            "out_hidden_size": _SIZES["hidden_size"],
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
    }
)

MODELS = {
    "qwen3": _QWEN3,
    "qwen3-tied": _QWEN3.but(tie_word_embeddings=True),
    "qwen3-moe": _QWEN3_MOE,
    "mixtral": _MIXTRAL,
    "deepseek-v3": _DEEPSEEK_V3,  # Its router's bias is float32.
    "deepseek-v3-mtp": _DEEPSEEK_V3.but(num_nextn_predict_layers=1),
    "gpt-oss": _GPT_OSS,
    "gemma4": _GEMMA4,  # Its layer_scalar is a buffer that is loaded.
    "qwen3-vl": _QWEN3_VL,
    "qwen3-block-fp8": _QWEN3.but(quantization_config=_BLOCK_FP8),
    "qwen3-moe-block-fp8": _QWEN3_MOE.but(quantization_config=_BLOCK_FP8 | _ROUTERS),
    "qwen3-static-fp8": _QWEN3.but(quantization_config=_STATIC_FP8),  # With input and KV scales.
}

# Engines hold some of these checkpoints' bfloat16 tensors in float32.
WIDENED_MODELS = {
    "glm4-moe": Model(
        _config(
            "Glm4MoeForCausalLM",
            "glm4_moe",
            moe_intermediate_size=256,
            n_routed_experts=4,
            num_experts_per_tok=2,
            num_nextn_predict_layers=0,
        ),
        has_experts=True,
    ),
    "qwen3-next": _QWEN3_MOE.but(
        architectures=["Qwen3NextForCausalLM"],
        model_type="qwen3_next",
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        shared_expert_intermediate_size=256,
    ),
}
ALL_MODELS = MODELS | WIDENED_MODELS
ALL_MODELS["qwen3-vl-moe"] = Model(
    _QWEN3_VL.config
    | {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "text_config": _QWEN3_VL.config["text_config"]
        | {"model_type": "qwen3_vl_moe_text", "moe_intermediate_size": 256}
        | {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True},
    },
    has_experts=True,
    has_transposed_experts=True,
)
ALL_MODELS["qwen3-lone-kv-scale"] = dataclasses.replace(
    MODELS["qwen3-static-fp8"], has_lone_kv_scale=True
)
