"""The entries that `get_extra_state` adds to a state dict, as Transformer Engine's layers do."""

from typing import Any

from rdmad._shard import Shard

KEY = "_extra_state"


def is_opaque(name: str, value: Any) -> bool:
    """Whether this is extra state that is no tensor, such as None. Versions hold only tensors."""
    if not name.endswith(KEY):
        return False
    first = value[0] if isinstance(value, list | tuple) and value else value
    return not (isinstance(first, Shard) or hasattr(value, "__dlpack__"))


def is_unwanted(name: str, value: Any) -> bool:
    """Whether a reader has no use for this entry. An empty tensor stands for no state."""
    return name.endswith(KEY) and (is_opaque(name, value) or getattr(value, "shape", ()) == (0,))


def is_serialised(name: str, value: Any) -> bool:
    """Whether this is a layer's bookkeeping, as bytes in a tensor."""
    return name.endswith(KEY) and str(getattr(value, "dtype", "")).endswith("uint8")
