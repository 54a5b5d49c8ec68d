"""Where a local tensor lies in a global one."""

from collections.abc import Sequence
from typing import Any

from rdmad._arguments import dimensions
from rdmad._errors import InvalidArgumentError


class Shard:
    """Places a local tensor, or a strided view, as one box (slice) of a global tensor.

    Args:
        tensor: The box's elements. Its shape is the box's extent.
        global_shape: The shape of the whole tensor.
        offset: Where the box starts in each dimension. Defaults to zeros.
    """

    __slots__ = ("global_shape", "offset", "tensor")

    def __init__(
        self, tensor: Any, global_shape: Sequence[int], offset: Sequence[int] | None = None
    ) -> None:
        self.tensor = tensor
        self.global_shape = dimensions("global_shape", global_shape)
        rank = len(self.global_shape)
        self.offset = (0,) * rank if offset is None else dimensions("offset", offset)
        if len(self.offset) != rank or getattr(tensor, "ndim", rank) != rank:
            raise InvalidArgumentError(
                f"a Shard has the global shape {self.global_shape}, the offset {self.offset} and a "
                f"tensor of shape {tuple(getattr(tensor, 'shape', ()))}; give all three the same "
                "number of dimensions"
            )

    def __repr__(self) -> str:
        shape = tuple(getattr(self.tensor, "shape", ()))
        return f"Shard(<{shape}>, global_shape={self.global_shape}, offset={self.offset})"


class Replica(Shard):
    """A shard that this rank holds but does not push, because another rank pushes the same box."""

    __slots__ = ()
