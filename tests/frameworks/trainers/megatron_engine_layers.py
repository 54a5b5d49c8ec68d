"""Stands in for the layers of Transformer Engine, which needs a GPU.

They have its class names and parameters, and compute in plain torch. The attention, the MLPs and
the `TEGroupedMLP` that use them are Megatron's own, and so is what each row means.
"""

import functools

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP


def _norm(hidden, weight, config):
    scale = weight + 1 if config.layernorm_zero_centered_gamma else weight
    return torch.nn.functional.rms_norm(hidden, scale.shape, scale, config.layernorm_epsilon)


class TENorm(torch.nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.config = config
        self.weight = torch.nn.Parameter(torch.ones(hidden_size))

    def forward(self, hidden):
        return _norm(hidden, self.weight, self.config)


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, *args, **options):
        super().__init__(input_size, *args, **options)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size))

    def forward(self, hidden):
        return super().forward(_norm(hidden, self.layer_norm_weight, self.config))


class TELinear(torch.nn.Linear):
    """In its "duplicated" mode, with the whole weight on each rank."""

    parallel_mode = "duplicated"

    def __init__(self, input_size, output_size, *, config, **_):
        super().__init__(input_size, output_size, bias=False)
        self.config = config

    def forward(self, hidden):
        return super().forward(hidden), None


class TEDotProductAttention(torch.nn.Module):
    """Megatron's own cannot do MLA, context parallelism, or fewer KV groups than ranks."""

    def __init__(self, softmax_scale=None, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        by_head = [each.permute(1, 2, 0, 3) for each in (query, key, value)]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *by_head, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)


class GroupedTensor(torch.Tensor):
    """Has the shape of all of a rank's experts, and their values in a flat tensor beside it."""

    def __new__(cls, shape):
        grouped = torch.Tensor._make_wrapper_subclass(cls, shape)
        grouped.rowwise_data = torch.zeros(shape).flatten()
        return grouped

    @classmethod
    def __torch_dispatch__(cls, function, *_, **__):
        raise NotImplementedError(f"{function} would make a copy")


class _GroupedLinear(torch.nn.Module):
    def __init__(self, count, input_size, output_size, *, config, **_):
        super().__init__()
        self.config = config
        shape = [output_size, input_size]
        shape[self.cut] //= config.expert_tensor_parallel_size
        if getattr(config, "moe_single_grouped_weight", False):
            self._parameters["weight"] = GroupedTensor((count, *shape))
        else:
            for index in range(count):
                self.register_parameter(f"weight{index}", torch.nn.Parameter(torch.zeros(shape)))

    def forward(self, tokens, counts):
        weights = list(self._parameters.values())
        if isinstance(weights[0], GroupedTensor):
            weights = weights[0].rowwise_data.view(weights[0].shape)
        pairs = zip(tokens.split(counts), weights, strict=True)
        return torch.cat([part @ weight.T for part, weight in pairs]), None


class TEColumnParallelGroupedLinear(_GroupedLinear):
    cut = 0


class TERowParallelGroupedLinear(_GroupedLinear):
    cut = 1


def use_in(block, config):
    """Changes a block's local layer specs to what Megatron chooses with Transformer Engine."""
    multi_latent_attention.TELinear = TELinear
    block.layer_norm = TENorm
    for layer in {id(spec): spec.submodules for spec in block.layer_specs}.values():
        _use_in_attention(layer)
        _use_in_mlp(layer)
        if getattr(config, "mla_down_proj_fusion", False):
            layer.self_attention.module = multi_latent_attention.FusedMLASelfAttention
            layer.self_attention.submodules.linear_qkv_down_proj = ColumnParallelLinear


def _use_in_attention(layer):
    attention = layer.self_attention.submodules
    if hasattr(attention, "linear_qkv"):
        layer.input_layernorm, attention.linear_qkv = IdentityOp, TELayerNormColumnParallelLinear
        if attention.q_layernorm is not IdentityOp:
            attention.q_layernorm = attention.k_layernorm = TENorm
    else:
        layer.input_layernorm = TENorm
        attention.linear_q_down_proj = attention.linear_kv_down_proj = TELinear
        attention.linear_q_up_proj = attention.linear_kv_up_proj = TELayerNormColumnParallelLinear
        attention.q_layernorm = attention.kv_layernorm = IdentityOp


def _use_in_mlp(layer):
    mlp = layer.mlp.keywords["submodules"]
    if hasattr(mlp, "experts"):
        layer.pre_mlp_layernorm = TENorm
        linears = GroupedMLPSubmodules(TEColumnParallelGroupedLinear, TERowParallelGroupedLinear)
        mlp.experts = functools.partial(TEGroupedMLP, submodules=linears)
    else:
        layer.pre_mlp_layernorm, mlp.linear_fc1 = IdentityOp, TELayerNormColumnParallelLinear
