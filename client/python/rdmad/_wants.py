"""What a reader asks for when it has no memory to install into."""

import operator
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rdmad import _core, _frameworks
from rdmad._arguments import dimensions, text
from rdmad._errors import InvalidArgumentError


class Want:
    """Describes a tensor, or one box (slice) of it, by dtype and shape, without memory.

    Args:
        dtype: A torch or NumPy dtype, or a safetensors name such as "BF16".
        shape: The box's extent.
        global_shape: The shape of the whole tensor. Defaults to `shape`.
        offset: Where the box starts in each dimension. Defaults to zeros.
    """

    __slots__ = ("dtype", "global_shape", "offset", "shape")

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int],
        global_shape: Sequence[int] | None = None,
        offset: Sequence[int] | None = None,
    ) -> None:
        self.dtype = _frameworks.read_dtype(dtype).name
        self.shape = dimensions("shape", shape)
        whole = self.shape if global_shape is None else global_shape
        self.global_shape = dimensions("global_shape", whole)
        self.offset = (0,) * len(self.shape) if offset is None else dimensions("offset", offset)
        if not len(self.shape) == len(self.global_shape) == len(self.offset):
            raise InvalidArgumentError(
                f"{self} mixes numbers of dimensions; give all three the same"
            )

    def __repr__(self) -> str:
        return f"Want({self.dtype!r}, {self.shape}, {self.global_shape}, {self.offset})"


class Wants:
    """An `into` for `stage` and `subscribe` that has no memory. Create it once and reuse it.

    Args:
        wants: Maps each name to a Want, or to a list of them.
        device: A CUDA device, such as "cuda:0" or 0. The weights are then staged on that GPU, or in
            host memory pinned for it, and `Staged.read` yields CUDA tensors.
    """

    def __init__(self, wants: Mapping[str, Want | Sequence[Want]], device: Any = None) -> None:
        if not isinstance(wants, Mapping):
            raise InvalidArgumentError(
                f"wants is a {type(wants).__name__}; give a dict from names to rdmad.Want"
            )
        self._device = _cuda_ordinal(device)
        self._names_of_lists = {n for n, want in wants.items() if isinstance(want, list | tuple)}
        entries = []
        for name, given in wants.items():
            for want in given if isinstance(given, list | tuple) else [given]:
                if not isinstance(want, Want):
                    raise InvalidArgumentError(
                        f"the want for {name!r} is a {type(want).__name__}; give an rdmad.Want"
                    )
                box = (want.shape, want.global_shape, want.offset)
                entries.append((text("a name", name), _core.DType[want.dtype], *box))
        self._listed = [(name, dtype, list(shape)) for name, dtype, shape, *_ in entries]
        self._shards = _core.PreparedShards.wanting(entries, self._device)


def _cuda_ordinal(device: Any) -> int | None:
    if device is None or str(device) == "cpu":
        return None
    if str(device) == "cuda":
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return operator.index(cuda.current_device()) if cuda and cuda.is_initialized() else 0
    if named := re.fullmatch(r"(?:cuda:)?([0-9]{1,6})", str(device)):
        return int(named[1])
    raise InvalidArgumentError(f"device is {device!r}; give one such as 'cuda:0', or 'cpu'")
