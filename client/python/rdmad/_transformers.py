"""A transformers model under its checkpoint's names and layouts, from transformers' own tables.

The conversion that `save_pretrained` runs is traced, so there is no list of architectures here.
"""

import copy
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import _get_tied_weight_keys

from rdmad._checkpoint import CONFIG, GENERATION_CONFIG, Outline
from rdmad._dtensor import dtensor_type
from rdmad._errors import Error, InvalidArgumentError
from rdmad._local import on_meta
from rdmad._module import Ties, Weights, is_stage
from rdmad._rearrangement import Rearrangement
from rdmad._wrappers import plain_class, plain_copy, unwrapped


class Conversion:
    """Converts one model's tensors to its checkpoint's. It keeps neither the model nor a tensor.

    Args:
        unwrap: Returns the plain module inside each of the model's modules.

    Attributes:
        tied_away: The results that a checkpoint leaves out, because they are tied to others.
    """

    def __init__(
        self,
        model: Any,
        tensors: Mapping[str, Any],
        ties: Ties,
        unwrap: Callable[[Any], Any] = unwrapped,
    ) -> None:
        stand_ins = {name: on_meta(value) for name, value in tensors.items()}
        stand_ins |= {name: stand_ins[group[0]] for group in ties for name in group}
        twin = plain_copy(model, stand_ins, unwrap)
        _refuse_hidden_shards(twin, tensors)
        self._ties, self._settings = ties, _settings_of(twin)
        self.rearrangement = Rearrangement(lambda state: _revert(twin, state), tensors)
        if lost := sorted(self.rearrangement.dropped - set(twin._keys_to_ignore_on_save or ())):
            raise InvalidArgumentError(
                f"transformers' conversion to a checkpoint loses {len(lost)} tensors, such as "
                f"{lost[0]!r}; upgrade transformers, or give the tensors by name"
            )
        origins = self.rearrangement.origins
        spare = _spare_names(twin, ties)
        self.tied_away = {name for name, origin in origins.items() if origin in spare}
        strict = list(twin._keep_in_fp32_modules_strict or ())
        self.outline = Outline(
            {n: shape for n, shape in self.rearrangement.shapes.items() if n not in self.tied_away},
            above_bf16=_made_from(origins, strict),
            above_fp16=_made_from(origins, [*strict, *(twin._keep_in_fp32_modules or ())]),
            files=_files_of(twin, stand_ins),
        )
        if is_stage(twin):
            self.outline = _outline_of_all_stages(twin)

    def fits(self, model: Any, tensors: Mapping[str, Any], ties: Ties) -> bool:
        is_same = (ties, _settings_of(model)) == (self._ties, self._settings)
        return is_same and self.rearrangement.fits(tensors)


class _AlwaysTranspose(loading.Transpose):  # type: ignore[misc]
    """Transposes a tensor that transformers loads in either orientation, going by its shape.

    `save_pretrained` leaves it as the model holds it, but servers take only the published form.
    """

    def convert(self, input_dict: dict[str, Any], **options: Any) -> Any:
        ((tensor,),) = input_dict.values()
        if tensor.shape[self.dim0] == tensor.shape[self.dim1]:
            raise InvalidArgumentError(
                f"tensor {tensor.origin!r} is square, so transformers would read it one way round "
                "and a server the other; give the tensors by name, as their reader wants them"
            )
        return super().convert(input_dict, **options)

    @property
    def reverse_op(self) -> "_AlwaysTranspose":
        return self


def outline_of(model: Any) -> Outline:
    """Returns a model's Outline. The model may be on the meta device."""
    weights = Weights(model)
    return Conversion(model, weights.tensors, weights.ties()).outline


def _outline_of_all_stages(stage: Any) -> Outline:
    with torch.device("meta"):
        whole = plain_class(stage)._from_config(copy.deepcopy(stage.config))
    whole._weight_conversions = getattr(stage, "_weight_conversions", None)
    return outline_of(whole)


def _refuse_hidden_shards(twin: Any, tensors: Mapping[str, Any]) -> None:
    is_parallel = (getattr(twin, "_tp_size", None) or 1) > 1
    if is_parallel and not any(isinstance(value, dtensor_type()) for value in tensors.values()):
        raise InvalidArgumentError(
            "this release of transformers holds its tensor-parallel shards as plain tensors, which "
            "look whole; upgrade it, or give each by name as an rdmad.Shard"
        )


def _revert(twin: Any, state: dict[str, Any]) -> Mapping[str, Any]:
    ignored = set(twin._keys_to_ignore_on_save or ())
    state = {name: tensor for name, tensor in state.items() if name not in ignored}
    try:
        twin._weight_conversions = [_as_published(entry) for entry in _table_of(twin)]
        return dict(loading.revert_weight_conversion(twin, state))
    except Error:
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"transformers cannot convert this {type(twin).__name__} to its checkpoint's layout "
            f"({type(error).__name__}: {error}); convert it yourself, and give its tensors by name"
        ) from error


def _table_of(twin: Any) -> list[Any]:
    """Returns the conversions that loaded the model, or else the defaults for its class."""
    if (used := getattr(twin, "_weight_conversions", None)) is not None:
        return [entry for entry in used if not _dequantises(entry)]
    table = get_model_conversion_mapping(twin, add_legacy=False)
    return [entry for entry in table if not isinstance(entry, getattr(loading, "PrefixChange", ()))]


def _dequantises(entry: Any) -> bool:
    """Whether a quantiser's entry has left plain weights. Some releases cannot reverse those."""
    kinds = [type(operation) for operation in getattr(entry, "operations", ())]
    return bool(kinds) and all(
        "Dequantize" in kind.__name__ and kind.__module__ != loading.__name__ for kind in kinds
    )


def _as_published(entry: Any) -> Any:
    entry = copy.deepcopy(entry)
    for index, operation in enumerate(operations := getattr(entry, "operations", [])):
        if isinstance(operation, loading.Transpose) and operation.check_dims:
            operations[index] = _AlwaysTranspose(operation.dim0, operation.dim1)
    return entry


def _settings_of(model: Any) -> list[Any]:
    """Returns what a conversion depends on besides the tensors, in a form quick to compare."""
    configs = (model.config, getattr(model, "generation_config", None))
    conversions = getattr(model, "_weight_conversions", None)
    return [id(conversions), *map(_contents, configs)]


def _contents(value: Any) -> Any:
    """Returns a deep copy of a configuration, as plain dicts and lists."""
    if isinstance(value, PreTrainedConfig | GenerationConfig):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _contents(inner) for key, inner in value.items()}
    return list(map(_contents, value)) if isinstance(value, list) else value


def _spare_names(twin: Any, ties: Ties) -> set[str]:
    """Returns the names that the model declares as tied copies, which loading ties again."""
    declared = _get_tied_weight_keys(twin)
    spare: set[str] = set()
    for group in ties:
        copies = [name for name in sorted(group) if any(re.search(p, name) for p in declared)]
        spare.update(copies[: len(group) - 1])
    return spare


def _made_from(origins: Mapping[str, str], globs: list[str]) -> frozenset[str]:
    """Returns the results whose origins match `globs`, anywhere, as in `from_pretrained`."""
    if not globs:
        return frozenset()
    pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
    return frozenset(name for name, origin in origins.items() if pattern.search(origin))


def _files_of(twin: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(twin.config)
    config.architectures, config.dtype = [type(twin).__name__], twin.dtype
    pairs = getattr(twin, "all_tied_weights_keys", {}).items()
    if any(tensors[a] is not tensors[b] for a, b in pairs if a in tensors and b in tensors):
        # The weights are untied. A loader that tied them would lose one of the two.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    files = {CONFIG: config}
    if twin.can_generate():
        files[GENERATION_CONFIG] = twin.generation_config
    return {name: json.loads(file.to_json_string()) for name, file in files.items()}
