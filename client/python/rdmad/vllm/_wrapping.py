"""vLLM has no hook in its engine's core, so some of its methods are wrapped."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_KEY = "_rdmad"


def attached(make: Callable[[Any], T], owner: Any) -> T:
    """Returns rdmad's state on one of vLLM's objects, and creates it at the first call."""
    if _KEY not in vars(owner):
        vars(owner)[_KEY] = make(owner)
    ours: T = vars(owner)[_KEY]
    return ours


def wrap_method(instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Redirects calls of an instance's method to `wrapper(method, *args, **kwargs)`."""
    method = getattr(instance, name)
    # vLLM reads a method's signature to decode its arguments.
    setattr(instance, name, functools.wraps(method)(functools.partial(wrapper, method)))


def wrap_for_class(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Redirects calls of a class's method to `wrapper(method, self, *args, **kwargs)`."""
    function = getattr(kind, name)

    @functools.wraps(function)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(function.__get__(self), self, *args, **kwargs)

    setattr(kind, name, wrapped)
