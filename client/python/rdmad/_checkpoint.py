"""A trainer's weights under a checkpoint's names and layouts, which servers expect."""

import abc
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rdmad._core import DType, Fp8Scale
from rdmad._errors import InvalidArgumentError
from rdmad._name_rules import NameRules

# Keys of a version's metadata, which `rdmactl pull` writes as files.
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"

_DTYPE_NAMES = {DType.F32: "float32", DType.BF16: "bfloat16", DType.F16: "float16"}
_FP8_BLOCK = [128, 128]


@dataclass(frozen=True)
class Outline:
    """A description of the whole model, whatever part of it this rank holds.

    Attributes:
        shapes: The shape of every tensor of the checkpoint.
        above_bf16, above_fp16: The names that stay in fp32 when the rest is cast to that dtype.
        files: The contents of the checkpoint's JSON files, by name.
    """

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    above_bf16: frozenset[str] = frozenset()
    above_fp16: frozenset[str] = frozenset()
    files: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def adjust(self, rules: NameRules) -> NameRules:
        """Returns `rules`, with "*" skipping the tensors that the model keeps in fp32."""
        return rules.sparing(
            self.above_fp16 if rules.default_cast() is DType.F16 else self.above_bf16
        )

    def metadata(self, rules: NameRules) -> dict[str, str]:
        """Returns the files' text, updated to describe the weights as `rules` store them."""
        files = dict(self.files)
        if CONFIG in files:
            files[CONFIG] = config = _with_dtype(files[CONFIG], rules.default_cast())
            if rules.fp8_patterns():
                config["quantization_config"] = self._quantisation(rules)
        return {name: json.dumps(file, indent=2, sort_keys=True) for name, file in files.items()}

    def _quantisation(self, rules: NameRules) -> dict[str, Any]:
        """Returns the `quantization_config`. Without it, a loader would ignore the FP8 scales."""
        scales = {name: rules[name][2] for name, shape in self.shapes.items() if len(shape) > 1}
        kinds = set(scales.values()) - {None}
        if len(kinds) > 1:
            raise InvalidArgumentError(
                'fp8= has both "block" and "tensor", which a model\'s configuration cannot '
                "describe; choose one, or give the tensors by name"
            )
        plain = [name.removesuffix(".weight") for name, scale in scales.items() if scale is None]
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": _FP8_BLOCK if Fp8Scale.PER_BLOCK in kinds else None,
            "modules_to_not_convert": plain,
        }


@dataclass(frozen=True)
class Checkpoint:
    """A trainer's weights at one moment. It goes stale when the trainer's memory moves.

    Attributes:
        tensors: This rank's tensors. From an iterator, each is copied before the next is requested.
        ranks: The global ranks that together hold the model. Empty if this rank has all of it.
    """

    tensors: dict[str, Any] | Iterator[tuple[str, Any]]
    ranks: list[int] = field(default_factory=list)
    outline: Outline = field(default_factory=Outline)


class Source(abc.ABC):
    """Stands for a trainer in `push` and `verify`, and may be kept from step to step."""

    @abc.abstractmethod
    def look(self) -> Checkpoint: ...


def _with_dtype(config: Mapping[str, Any], dtype: DType | None) -> dict[str, Any]:
    """Returns `config` with its dtype replaced, in nested configurations too."""
    result = {k: _with_dtype(v, dtype) if isinstance(v, Mapping) else v for k, v in config.items()}
    if dtype is not None and result.get("dtype") in _DTYPE_NAMES.values():
        result["dtype"] = _DTYPE_NAMES[dtype]
    return result
