"""Tiny transformers models, each for another kind of entry in transformers' conversion tables."""

import copy
import functools
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

TOKENS = torch.arange(10, 22).view(2, 6)

# Four ranks divide neither the vocabulary nor the experts evenly.
_SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_EXPERTS = _SIZES | {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
_VISION = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 1, "patch_size": 4}
_VISION |= {"num_attention_heads": 2, "image_size": 16}
_MLA = {"q_lora_rank": 24, "kv_lora_rank": 16, "num_key_value_heads": 4, "head_dim": 8}
_MLA |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_ROUTED = {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}

ARCHITECTURES = {
    "LlamaForCausalLM": _SIZES,
    "Qwen3ForCausalLM": _SIZES | {"tie_word_embeddings": True},
    "Qwen3MoeForCausalLM": _EXPERTS | {"num_experts": 6},  # Experts are fused and stacked.
    "MixtralForCausalLM": _EXPERTS | {"num_local_experts": 6},  # They are renamed too.
    "DeepseekV3ForCausalLM": _EXPERTS | _MLA | _ROUTED,  # A buffer stays in fp32.
    "Glm4MoeForCausalLM": _EXPERTS | _ROUTED,
    "GptOssForCausalLM": _EXPERTS | {"num_local_experts": 6},
    "Qwen3NextForCausalLM": _EXPERTS
    | {"num_experts": 6, "layer_types": ["linear_attention", "full_attention"]}
    | {"shared_expert_intermediate_size": 24, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "GPTNeoXForCausalLM": _SIZES,
    # Every name changes.
    "Gemma3ForConditionalGeneration": {
        "text_config": _SIZES,
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
    },
    "LlavaForConditionalGeneration": {
        "text_config": _SIZES | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
    },
    # The checkpoint fuses what the model holds apart.
    "NomicBertModel": _SIZES | {"num_key_value_heads": 4},
}


def build(architecture, seed, **changes):
    """In fp32, with other values in every tensor for each seed."""
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**copy.deepcopy(ARCHITECTURES[architecture] | changes)))
    randomise(model, seed)
    return model.eval()


def randomise(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 8)


def saved(model):
    """The tensors that `save_pretrained` writes."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        (file,) = Path(folder).glob("*.safetensors")
        return safetensors.torch.load(file.read_bytes())


@torch.no_grad()
def output(model):
    return model(input_ids=TOKENS)[0]


def blocks_of(model):
    kind = transformers.modeling_layers.GradientCheckpointingLayer
    return [module for module in model.modules() if isinstance(module, kind)]


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def fsdp2(model, shape=(4,), **options):
    for module in (*blocks_of(model), model):
        fsdp.fully_shard(module, mesh=mesh(*shape), **options)
    return model


def fsdp1(model, **options):
    policy = fsdp.wrap.CustomPolicy(set(blocks_of(model)).__contains__)
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )
