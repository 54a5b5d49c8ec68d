"""The options of a push that depend on a tensor's name."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from rdmad import _extra_state
from rdmad._arguments import text
from rdmad._core import DType, Fp8Scale
from rdmad._errors import InvalidArgumentError

_CASTS = {
    **dict.fromkeys(["float32", "fp32", "f32"], DType.F32),
    **dict.fromkeys(["bfloat16", "bf16"], DType.BF16),
    **dict.fromkeys(["float16", "fp16", "f16"], DType.F16),
}
_FP8 = {"block": Fp8Scale.PER_BLOCK, "tensor": Fp8Scale.PER_TENSOR}
# Suffixes of the scales of weights that are FP8 already. `_MAYBE_SCALES` are never quantised, and
# "*" does not cast `_SURELY_SCALES`.
_MAYBE_SCALES, _SURELY_SCALES = ("_scale_inv", "_scale"), ("_scale_inv", "weight_scale")
_NAMES_REMEMBERED = 1 << 20

T = TypeVar("T")
_Choices = tuple[tuple[str, T | None], ...]
_Rule = tuple[DType | None, bool, Fp8Scale | None]


class NameRules(dict[str, _Rule]):
    """Maps a name to its (cast, per_rank, fp8) settings. Each name is matched once and cached."""

    def __init__(
        self,
        casts: _Choices[DType],
        per_rank: tuple[str, ...],
        fp8: _Choices[Fp8Scale],
        spared: frozenset[str],
    ) -> None:
        self._casts = casts
        self._spared = spared
        self._per_rank = per_rank
        self._fp8 = fp8

    def __missing__(self, name: str) -> _Rule:
        if len(self) >= _NAMES_REMEMBERED:
            self.clear()
        per_rank = any(fnmatch.fnmatchcase(name, glob) for glob in self._per_rank)
        per_rank |= name.endswith(_extra_state.KEY)  # Extra state may differ by rank.
        is_spared = name in self._spared
        fp8 = None if name.endswith(_MAYBE_SCALES) else _choose(self._fp8, name, is_spared)
        cast = _choose(self._casts, name, is_spared or name.endswith(_SURELY_SCALES))
        rule = self[name] = cast, per_rank, fp8
        return rule

    def sparing(self, names: frozenset[str]) -> "NameRules":
        """Returns the same rules, except that "*" skips `names`."""
        return _shared_rules(self._casts, self._per_rank, self._fp8, names)

    def default_cast(self) -> DType | None:
        return dict(self._casts).get("*")

    def cast_patterns(self) -> list[str]:
        """Returns the `dtype` patterns other than "*"."""
        return [glob for glob, _ in self._casts if glob != "*"]

    def fp8_patterns(self) -> list[str]:
        """Returns the `fp8` patterns that ask for quantisation."""
        return [glob for glob, scale in self._fp8 if scale is not None]


_shared_rules = functools.lru_cache(maxsize=16)(NameRules)


def name_rules(dtype: Any = None, per_rank: str | Iterable[str] = (), fp8: Any = None) -> NameRules:
    globs = (
        per_rank if isinstance(per_rank, Iterable) and not isinstance(per_rank, str) else [per_rank]
    )
    return _shared_rules(
        _read_choices("dtype", dtype, _parse_dtype),
        tuple(text("a pattern of per_rank", glob) for glob in globs),
        _read_choices("fp8", fp8, _parse_fp8),
        frozenset(),
    )


def _read_choices(option: str, given: Any, parse: Callable[[Any], T | None]) -> _Choices[T]:
    by_glob = given if isinstance(given, Mapping) else {"*": given}
    choices = [(text(f"a key of {option}", glob), parse(to)) for glob, to in by_glob.items()]
    choices.sort(key=lambda choice: choice[0] == "*")  # Try "*" last, wherever it was written.
    return tuple(choices)


def _choose(choices: _Choices[T], name: str, is_spared: bool) -> T | None:
    tried = (choice for choice in choices if not (is_spared and choice[0] == "*"))
    return next((to for glob, to in tried if fnmatch.fnmatchcase(name, glob)), None)


def _parse_fp8(given: Any) -> Fp8Scale | None:
    if given is None:
        return None
    if isinstance(given, str) and given in _FP8:
        return _FP8[given]
    raise InvalidArgumentError(f'fp8 is {given!r}; give "block", "tensor" or None')


def _parse_dtype(given: Any) -> DType | None:
    if given is None:
        return None
    spelling = getattr(given, "__name__", None) or str(given)  # np.float16 is a class.
    if dtype := _CASTS.get(spelling.removeprefix("torch.").lower()):
        return dtype
    if any(word in spelling.lower() for word in ("e4m3", "float8", "fp8")):
        advice = "FP8 needs scales, so it has its own option, fp8="
    else:
        advice = "For any other dtype, convert the tensors before the push"
    raise InvalidArgumentError(
        f"dtype is {given!r}; give float32, bfloat16, float16 or None. {advice}"
    )
