"""Small models whose forward pass shows every weight, and the wrappers that users put on them."""

import warnings

import torch
from torch import nn

TOKENS = torch.arange(7)


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 8)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8)) for _ in range(2))
        )
        self.mix = nn.Parameter(torch.randn(3, 5, 8))
        self.head = nn.Linear(8, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(7))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)) * self.mix.sum((0, 1))) + self.shift


class Fused(Net):
    """Holds `mix` in another order than its state dict does, so that has a copy."""

    def __init__(self, seed):
        super().__init__(seed)
        self.mix = nn.Parameter(self.mix.detach().transpose(0, 1).contiguous())
        self.register_state_dict_post_hook(_transpose_mix)
        self.undo = self.register_load_state_dict_pre_hook(_transpose_mix)


def _transpose_mix(module, state, prefix, *_):
    state[prefix + "mix"] = state[prefix + "mix"].transpose(0, 1).contiguous()


def output(model):
    with torch.no_grad():
        return model(TOKENS)


def computes_as(model, other):
    return torch.allclose(output(model), output(other), rtol=1e-4, atol=1e-4)


def with_float8(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of torchao's own imports.
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(model, config=config)
