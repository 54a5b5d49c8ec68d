"""Sees every collective and every send of torch.distributed, whoever starts it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NAMESPACES = {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}


class Wire(TorchDispatchMode):
    """Counts them, and the bytes of the tensors that they are given, on this thread."""

    def __init__(self):
        super().__init__()
        self.calls = self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace in _NAMESPACES:
            self.calls += 1
            self.bytes += sum(t.nbytes for t in tree_leaves((args, kwargs)) if torch.is_tensor(t))
        return function(*args, **(kwargs or {}))
