"""Notices an update that changes nothing, as when a trainer pushes a copy that it never trains."""

from typing import Any

import torch

_SAMPLED_BYTES = 1024  # Of each parameter. A step of RL changes a percent or so of bf16 values.


def sample(model: Any) -> list[Any]:
    """Bytes from all over each parameter, on the CPU. Equal weights give equal samples."""
    by_device: dict[Any, list[Any]] = {}
    for parameter in model.parameters():
        is_plain = type(parameter.data) is torch.Tensor and not parameter.is_meta
        if is_plain and (size_bytes := parameter.nbytes) > 0:
            start = parameter.storage_offset() * parameter.itemsize
            memory = parameter.untyped_storage()
            size_bytes = min(size_bytes, memory.nbytes() - start)
            step = size_bytes // _SAMPLED_BYTES | 1  # Odd, so it comes to each byte of a number.
            picked = torch.empty(0, dtype=torch.uint8, device=parameter.device)
            picked.set_(memory, start, ((size_bytes - 1) // step + 1,), (step,))
            by_device.setdefault(parameter.device, []).append(picked)
    return [torch.cat(samples).cpu() for samples in by_device.values()]


def are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
