"""Notices an update that changes nothing, as when a trainer pushes a copy that it never trains."""

from typing import Any

import torch

# Of each parameter, 1 KiB in cache lines. A step of RL changes a percent or so of bf16 values.
_RUNS, _RUN_BYTES = 16, 64


def sample(model: Any) -> list[Any]:
    """Bytes from all over each parameter, on the CPU. Equal weights give equal samples."""
    by_device: dict[Any, list[Any]] = {}
    for parameter in model.parameters():
        if type(parameter.data) is torch.Tensor and not parameter.is_meta:
            memory, start = parameter.untyped_storage(), parameter.storage_offset()
            start *= parameter.itemsize
            size_bytes = min(parameter.nbytes, memory.nbytes() - start)
            run_bytes = min(size_bytes, _RUN_BYTES)
            picked = torch.empty(0, dtype=torch.uint8, device=parameter.device)
            picked.set_(memory, start, (_RUNS, run_bytes), ((size_bytes - run_bytes) // _RUNS, 1))
            by_device.setdefault(parameter.device, []).append(picked)
    return [torch.cat(samples, 1).cpu() for samples in by_device.values()]


def are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
