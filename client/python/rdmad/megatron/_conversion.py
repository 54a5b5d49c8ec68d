"""What turns one of Megatron's tensors into the checkpoint's. It is traced, and never run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rdmad._tracing import Traced
from rdmad.megatron._stage import Place


def held_elsewhere(like: Any) -> Any:
    """A traced tensor of that shape, of which this rank has nothing."""
    return Traced(like.shape, like.dtype, [], like.origin)


class Peers:
    """A tensor-parallel group that sends nothing, and answers as a process group does.

    Attributes:
        has_gathered: Until it has, the tensor counts as whole on each rank.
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
        names: The checkpoint's.
        run: From this rank's part to those tensors, whole.
    """

    names: list[str]
    run: Callable[[Any, Peers], dict[str, Any]]
