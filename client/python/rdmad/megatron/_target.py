"""The transformers model that a Megatron model is to become."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from rdmad._checkpoint import Outline
from rdmad._errors import InvalidArgumentError
from rdmad._transformers import outline_of

_MAX_KEPT = 4


@dataclass(frozen=True, eq=False)
class Target:
    """What the checkpoint holds, and how its model interprets that.

    Attributes:
        config: The transformers configuration.
        has_zero_centred_norms: Whether a norm scales by 1 + weight.
        has_interleaved_rotary: Whether rotary embedding pairs adjacent channels, not the halves.
    """

    config: Any
    outline: Outline
    has_zero_centred_norms: bool
    has_interleaved_rotary: bool


_kept: dict[tuple[type, str, Any], Target] = {}


def target_of(given: Any, dtype: Any) -> Target:
    """Returns the Target of a configuration or a model. Cached, since it is slow to make."""
    is_model = isinstance(given, transformers.PreTrainedModel)
    config = given.config if is_model else given
    if not isinstance(config, transformers.PretrainedConfig):
        raise InvalidArgumentError(
            f"hf_config is of type {type(given).__name__}; give the model's transformers "
            "configuration, as from AutoConfig.from_pretrained"
        )
    key = type(given), config.to_json_string(use_diff=False), dtype
    if (target := _kept.get(key)) is None:
        model = _without_weights(type(given) if is_model else None, config, dtype)
        target = Target(
            model.config, outline_of(model), _is_zero_centred(model), _rotates_pairs(model)
        )
        if len(_kept) >= _MAX_KEPT:
            _kept.clear()
        _kept[key] = target
    return target


def _without_weights(model_class: Any, config: Any, dtype: Any) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # It describes the starting checkpoint.
    if model_class is None:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None:
        raise InvalidArgumentError(
            f"transformers has no causal language model for a {type(config).__name__}; build the "
            "model under torch.device('meta'), and give it in place of its configuration"
        )
    config.architectures = [model_class.__name__]
    with torch.device("meta"):
        return model_class._from_config(config, dtype=dtype, attn_implementation="eager")


def _is_zero_centred(model: Any) -> bool:
    """Whether the model's last norm gives a non-zero output with a weight of zero."""
    norms = [
        module
        for module in model.modules()
        if type(module).__name__.endswith("Norm") and getattr(module, "weight", None) is not None
    ]
    if not norms:
        return False
    zeros = {name: torch.zeros(value.shape) for name, value in norms[-1].named_parameters()}
    ramp = torch.arange(float(len(norms[-1].weight)))
    return bool(torch.func.functional_call(norms[-1], zeros, ramp[None, None]).any())


def _rotates_pairs(model: Any) -> bool:
    """Whether the model's `rotate_half` pairs adjacent channels."""
    rotate = getattr(sys.modules[type(model).__module__], "rotate_half", None)
    return rotate is not None and rotate(torch.arange(4.0)).tolist() == [-1, 0, -3, 2]
