"""Conversions from Megatron's tensors to the checkpoint's. They are only traced, never run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rdmad._tracing import Traced
from rdmad.megatron._stage import Place


def held_elsewhere(like: Any) -> Any:
    """Returns a traced tensor shaped as `like`, of which this rank holds nothing."""
    return Traced(like.shape, like.dtype, [], like.origin)


class Peers:
    """A fake tensor-parallel process group, which sends nothing.

    Attributes:
        has_gathered: Whether a conversion gathered. If not, each rank holds the tensor whole.
    """

    def __init__(self, place: Place) -> None:
        self._place = place
        self.has_gathered = False

    def rank(self) -> int:
        return self._place.rank

    def size(self) -> int:
        return self._place.size

    def gather(self, part: Any) -> list[Any]:
        self.has_gathered = True
        return [part if r == self.rank() else held_elsewhere(part) for r in range(self.size())]


class Conversion(NamedTuple):
    """One way to place a weight in a checkpoint.

    Attributes:
        names: The names of the checkpoint's tensors that the weight becomes.
        run: Converts this rank's part of the weight to those tensors, whole.
    """

    names: list[str]
    run: Callable[[Any, Peers], dict[str, Any]]
