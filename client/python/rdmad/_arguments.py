"""Checks that turn an argument of the wrong type into an error that names it."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from rdmad._errors import InvalidArgumentError

DEFAULT_TIMEOUT = 300.0


def whole_number(what: str, value: Any, *, least: int = 0, bits: int = 31) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        pass
    else:
        if least <= number < 2**bits:
            return number
    raise InvalidArgumentError(
        f"{what} is {value!r}; give a whole number from {least} to 2**{bits} - 1"
    )


def version_number(value: Any) -> int | None:
    return None if value is None else whole_number("version", value, bits=64)


def dimensions(what: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise InvalidArgumentError(f"{what} is {values!r}; give one number for each dimension")
    return tuple([whole_number(f"an entry of {what}", value, bits=63) for value in values])


def seconds(value: Any) -> float:
    """Converts a timeout. None means no limit other than the daemon's."""
    if value is None:
        return math.inf
    if hasattr(value, "__float__") and float(value) >= 0:
        return float(value)
    raise InvalidArgumentError(f"timeout is {value!r}; give a number of seconds")


def text(what: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    raise InvalidArgumentError(f"{what} is of type {type(value).__name__}; give a str")


def optional_text(what: str, value: Any) -> str | None:
    return None if value is None else text(what, value)


def group_names(value: Any) -> list[str]:
    if value is None:
        return []
    given = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if names := [text("a group's name", name) for name in given]:
        return names
    raise InvalidArgumentError("groups names no group; name some, or leave it out to wait for all")


def texts(what: str, values: Any) -> dict[str, str]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise InvalidArgumentError(f"{what} is of type {type(values).__name__}; give a dict of str")
    return {text(f"a key of {what}", k): text(f"{what}[{k!r}]", v) for k, v in values.items()}
