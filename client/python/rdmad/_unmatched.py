"""Reports `dtype` and `fp8` patterns that have no effect, such as misspelt ones."""

import fnmatch
import warnings

from rdmad._errors import InvalidArgumentError, UsageWarning
from rdmad._name_rules import NameRules
from rdmad._report import _depth_of_caller

_NAMES_LISTED = 3


def refuse_idle_fp8(rules: NameRules, names: list[str]) -> None:
    """Raises if `fp8=` was given. Call it for a whole version in which nothing is quantised."""
    patterns = rules.fp8_patterns()
    if not patterns:
        return
    matched = [name for name in names if rules[name][2] is not None]
    if matched:
        cause = (
            f"what it matches, such as {matched[:_NAMES_LISTED]}, is not fp32, bf16 or fp16 with "
            "two dimensions or more; leave fp8= out for weights that are quantised already"
        )
    else:
        cause = f"it selects none of the names, such as {names[:_NAMES_LISTED]}; correct it"
    raise InvalidArgumentError(f"fp8= for {patterns} would quantise nothing, because {cause}")


class CastWatch:
    """Warns of each `dtype` pattern that matches nothing, once."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._last_match: dict[str, str] = {}  # Tried first, because steps repeat their names.

    def check(self, rules: NameRules, names: list[str]) -> None:
        for pattern in rules.cast_patterns():
            if pattern in self._told or self._last_match.get(pattern) in names:
                continue
            if matches := fnmatch.filter(names, pattern):
                self._last_match[pattern] = matches[0]
                continue
            warnings.warn(
                f"the dtype pattern {pattern!r} matches none of this rank's tensors, such as "
                f"{names[:_NAMES_LISTED]}; correct it, or leave it out",
                UsageWarning,
                stacklevel=_depth_of_caller(),
            )
            self._told.add(pattern)
