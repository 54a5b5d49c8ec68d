"""Notices an update that changes nothing, as when a trainer pushes a copy that it never trains."""

from typing import Any

import torch

# Samples 16 cache lines of each parameter. An RL step changes about 1% of bf16 values.
_RUNS, _RUN_BYTES = 16, 64


class Sampler:
    """Samples a model's parameters. It keeps their memory alive.

    Create it before the pause, so that the pause includes no walk over the model.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        plain = (p for p in model.parameters() if type(p.data) is torch.Tensor and not p.is_meta)
        self._addresses = {parameter: parameter.data_ptr() for parameter in plain}
        self._views: dict[Any, list[Any]] = {}
        for parameter in self._addresses:
            self._views.setdefault(parameter.device, []).append(_pick(parameter))

    def sample(self) -> list[Any]:
        """Returns bytes from across each parameter, on the CPU.

        Equal weights give equal samples.
        """
        has_moved = any(p.data_ptr() != address for p, address in self._addresses.items())
        views = Sampler(self._model)._views if has_moved else self._views
        return [torch.cat(some, 1).cpu() for some in views.values()]


def are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _pick(parameter: Any) -> Any:
    memory, start = parameter.untyped_storage(), parameter.storage_offset() * parameter.itemsize
    size_bytes = min(parameter.nbytes, memory.nbytes() - start)
    run_bytes = min(size_bytes, _RUN_BYTES)
    picked = torch.empty(0, dtype=torch.uint8, device=parameter.device)
    return picked.set_(memory, start, (_RUNS, run_bytes), ((size_bytes - run_bytes) // _RUNS, 1))
