"""Refuses a version in which two weights that the model ties are different (CURRENT)."""

import math

import torch

from rdmad._errors import InvalidArgumentError
from rdmad._serving.lesson import Specs
from rdmad._staged import Staged
from rdmad._wants import Want, Wants

_ROWS = 16  # Enough, because two matrices that were trained separately differ in every row.


class Twins:
    """Compares some rows of each pair, in host memory."""

    def __init__(self, specs: Specs, pairs: list[tuple[str, str]]) -> None:
        self._pairs = pairs
        wants = {}
        for name in {name for pair in pairs for name in pair}:
            dtype, (rows, *rest) = specs[name]
            starts = range(0, rows, math.ceil(rows / _ROWS) or 1)
            shape, zeros = (rows, *rest), [0] * len(rest)
            wants[name] = [Want(dtype, (1, *rest), shape, (row, *zeros)) for row in starts]
        self.wants = Wants(dict(sorted(wants.items())))

    def check(self, what: str, staged: Staged) -> None:
        rows = {name: torch.cat(some) for name, some in staged._map("torch").items()}
        for first, second in self._pairs:
            if not torch.equal(rows[first].view(torch.uint8), rows[second].view(torch.uint8)):
                raise InvalidArgumentError(
                    f"{what} has different values for {first!r} and {second!r}, which the model "
                    "holds as one; tie them in the trainer, or start the server with "
                    "tie_word_embeddings off"
                )
