"""FP8 in plain torch, on the CPU, and weights to try it on.

On CUDA, torch divides by a number through its reciprocal.
"""

import torch

import rdmad


def quantised(name, weight, kind="block"):
    """The two tensors that a push makes of one."""
    weight = weight.detach().cpu().float()
    if kind == "tensor":
        scale = weight.abs().max().clamp(min=1e-12) / 448
        return {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax(dim=(-3, -1)).clamp(min=1e-12) / 448
    each = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    return {name: (weight / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def all_quantised(tensors, kind="block"):
    return {
        k: v for name, weight in tensors.items() for k, v in quantised(name, weight, kind).items()
    }


def weight(*shape, seed=0):
    """Its magnitudes span all of e4m3, and differ from block to block."""
    generator = torch.Generator().manual_seed(seed)
    spread = 2.0 ** torch.randint(-16, 3, shape, generator=generator)
    return torch.randn(shape, generator=generator) * spread


def rows(whole, start, end):
    return rdmad.Shard(whole[start:end], whole.shape, (start, 0))
