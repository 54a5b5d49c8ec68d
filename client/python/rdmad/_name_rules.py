"""The options of a push that go by a tensor's name."""

import fnmatch
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from rdmad._arguments import text
from rdmad._core import DType
from rdmad._errors import InvalidArgumentError

_CASTS = {
    **dict.fromkeys(["float32", "fp32", "f32"], DType.F32),
    **dict.fromkeys(["bfloat16", "bf16"], DType.BF16),
    **dict.fromkeys(["float16", "fp16", "f16"], DType.F16),
}
_NAMES_REMEMBERED = 1 << 20


class NameRules(dict[str, tuple[DType | None, bool]]):
    """From a name to its cast, and whether it may differ by rank. Each is matched only once."""

    def __init__(self, casts: tuple[tuple[str, DType | None], ...], per_rank: tuple[str, ...]):
        self._casts = casts
        self._per_rank = per_rank

    def __missing__(self, name: str) -> tuple[DType | None, bool]:
        if len(self) >= _NAMES_REMEMBERED:
            self.clear()
        cast = next((to for glob, to in self._casts if fnmatch.fnmatchcase(name, glob)), None)
        rule = self[name] = cast, any(fnmatch.fnmatchcase(name, glob) for glob in self._per_rank)
        return rule


_shared_rules = functools.lru_cache(maxsize=16)(NameRules)


def name_rules(dtype: Any = None, per_rank: str | Iterable[str] = ()) -> NameRules:
    given = dtype if isinstance(dtype, Mapping) else {"*": dtype}
    casts = [(text("a key of dtype", glob), _parse_dtype(to)) for glob, to in given.items()]
    casts.sort(key=lambda rule: rule[0] == "*")  # Wherever the default is, it hides nothing.
    globs = (
        per_rank if isinstance(per_rank, Iterable) and not isinstance(per_rank, str) else [per_rank]
    )
    return _shared_rules(tuple(casts), tuple(text("a pattern of per_rank", glob) for glob in globs))


def _parse_dtype(given: Any) -> DType | None:
    if given is None:
        return None
    spelling = getattr(given, "__name__", None) or str(given)  # np.float16 is a class.
    if dtype := _CASTS.get(spelling.removeprefix("torch.").lower()):
        return dtype
    raise InvalidArgumentError(f"dtype is {given!r}; give float32, bfloat16, float16 or None")
