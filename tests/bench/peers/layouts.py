"""Which bytes of the reference workload pass between which ranks, as addresses."""

import numpy as np
import torch

from tests.bench.torch_routes import served_dim


def live_arrays(rank):
    return {name: t.to_local().view(torch.int16).numpy() for name, t in rank.state.items()}


def shared_views(rank, other):
    """What this rank has in common with that index of the other side, in an order that both use.

    Returns the views that are contiguous on both sides, and those that the trainer has strided.
    """
    contiguous, strided = [], []
    for name, array in live_arrays(rank).items():
        dim = served_dim(name)
        if dim is None:
            contiguous.append(array if rank.trains else np.split(array, 2)[other])
        elif dim == 1:
            strided.append(np.split(array, 2, axis=1 if rank.trains else 0)[other])
        elif other == rank.index:
            contiguous.append(array)
    return contiguous, strided


class Packed:
    """One buffer with room for some views, end to end."""

    def __init__(self, views):
        ends = np.cumsum([view.size for view in views])
        self.buffer = np.ones(ends[-1], np.int16)
        self.slots = [
            self.buffer[end - view.size : end].reshape(view.shape)
            for view, end in zip(views, ends, strict=True)
        ]
        self._views = views

    def fill(self):
        for slot, view in zip(self.slots, self._views, strict=True):
            np.copyto(slot, view)

    def install(self):
        for slot, view in zip(self.slots, self._views, strict=True):
            np.copyto(view, slot)


def blocks_of(arrays, most_bytes):
    """Returns the address and size of each block of some contiguous arrays."""
    return [
        (array.ctypes.data + offset, min(most_bytes, array.nbytes - offset))
        for array in arrays
        for offset in range(0, array.nbytes, most_bytes)
    ]


def rows_of(arrays):
    return [(row.ctypes.data, row.nbytes) for array in arrays for row in array]
