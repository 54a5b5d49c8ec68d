"""Tells whether anything outside rdmad refers to an argument.

What a reference count includes differs among releases of Python, so the count is compared with that
of a control object. References that a debugger or a decorator adds can only make an object seem
kept, which is the lenient answer.
"""

import sys
from typing import Any


class Argument:
    """Holds an argument, once the function that took it has deleted its own variable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def is_kept(self, *, during_call: bool) -> bool:
        """Whether the caller could reach the value later.

        Args:
            during_call: The call that passed the value is still running. Python 3.10 then holds one
                more reference.
        """
        return self.count() > _UNKEPT + (during_call and sys.version_info < (3, 11))

    def count(self) -> int:
        return sys.getrefcount(self.value)


def _count_control() -> int:
    control = Argument({})
    return control.count()


_UNKEPT = _count_control()
