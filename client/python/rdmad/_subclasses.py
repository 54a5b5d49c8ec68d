"""Tensor subclasses that only wrap one plain tensor, as the weights of float8 training do."""

import sys
from typing import Any

from rdmad._errors import InvalidArgumentError

# Where torchao caches a scale that it derived from the weight. None makes it derive a new one.
_CACHED_SCALE = "_precomputed_scale"

_transparent_classes: set[type] = set()


def is_wrapper(tensor: Any) -> bool:
    """Whether the tensor's memory belongs to inner tensors. Rule out DTensors before calling."""
    return hasattr(type(tensor), "__tensor_flatten__")


def unwrap(name: str, tensor: Any) -> Any:
    """Returns the plain tensor that holds the same values, which may be `tensor` itself."""
    while is_wrapper(tensor):
        tensor = inner(name, tensor)
    return tensor


def inner(name: str, wrapper: Any) -> Any:
    """Removes one wrapper. Raises if the wrapper stands for other values than it holds."""
    if hasattr(wrapper, "trigger_wait"):  # The result of a collective that may still be running.
        return wrapper.trigger_wait()
    fields = [field for field in wrapper.__tensor_flatten__()[0] if field != _CACHED_SCALE]
    if len(fields) == 1 and _is_transparent(wrapper, held := getattr(wrapper, fields[0])):
        return held
    raise InvalidArgumentError(
        f"tensor {name!r} is a {type(wrapper).__name__}, which does not hold its values as one "
        f"plain {wrapper.dtype} tensor; pass the tensors inside it ({', '.join(fields)}) under "
        "names of their own, or dequantise it"
    )


def forget_derived(tensor: Any) -> None:
    """Drops what a wrapper computed from values that have since been overwritten."""
    if getattr(tensor, _CACHED_SCALE, None) is not None:
        setattr(tensor, _CACHED_SCALE, None)


def _is_transparent(wrapper: Any, held: Any) -> bool:
    if held.dtype != wrapper.dtype or held.shape != wrapper.shape:
        return False
    if any(type(value) is float for value in vars(wrapper).values()):  # Probably a scale.
        return False
    if type(wrapper) in _transparent_classes or held.is_meta:
        return True
    # Test what the class computes with. That costs a copy, so remember a pass on non-zero values.
    torch = sys.modules["torch"]
    try:
        with torch.no_grad():
            if not torch.allclose(wrapper * 1, held, rtol=0, atol=0, equal_nan=True):
                return False
    except (RuntimeError, TypeError):
        return False
    if held.any():
        _transparent_classes.add(type(wrapper))
    return True
