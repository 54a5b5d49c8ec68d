"""Chooses a module's tensor names: its checkpoint's names, for a transformers or PEFT model.

The code for each library is imported only for a module of that library.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from rdmad._checkpoint import Checkpoint
from rdmad._errors import InvalidArgumentError
from rdmad._module import Ties, Weights
from rdmad._wrappers import unwrapped

if TYPE_CHECKING:
    from rdmad._rearrangement import Rearrangement
    from rdmad._transformers import Conversion

# Cached, because a trace runs transformers' patterns over every name, which is slow.
_conversions: "weakref.WeakKeyDictionary[Any, Conversion]" = weakref.WeakKeyDictionary()


def checkpoint_of(module: Any, weights: Weights, lora: Any) -> Checkpoint:
    """Returns what a push of the module contains."""
    if lora not in (None, "merge", "adapter"):
        raise InvalidArgumentError(f'lora is {lora!r}; give "merge" or "adapter"')
    if not weights.has_adapters:
        if lora is not None:
            raise InvalidArgumentError(
                f"lora is {lora!r}, and the module has no layer of PEFT's; leave it out, or give "
                "the model that get_peft_model returned"
            )
        return _converted(
            module, weights.tensors, weights.tensors, weights.ties(), weights, unwrapped
        )

    from rdmad import _peft

    if lora == "adapter":
        rearrangement, outline = _peft.adapter_of(module, weights.tensors)
        _refuse_trained_outside(weights, rearrangement)
        return Checkpoint(rearrangement.apply(weights.tensors), weights.ranks(), outline)
    base = _peft.Base(module, weights)
    return _converted(module, base.tensors, base.merged(), base.ties, weights, _peft.base_of)


class Names:
    """The names that a module asks for as a reader. A PEFT model asks only for its adapter.

    Args:
        tensors: Replaces `weights.tensors`, under the same names.

    Attributes:
        views: Views of the tensors, under the names to ask for.
    """

    def __init__(
        self, module: Any, weights: Weights, tensors: dict[str, Any] | None = None
    ) -> None:
        self.views = weights.tensors if tensors is None else tensors
        self._rearrangement: Rearrangement | None = None
        if weights.has_adapters:
            from rdmad import _peft

            self._rearrangement, _ = _peft.adapter_of(module, self.views)
        elif _is_of_transformers(model := unwrapped(module)):
            conversion = _conversion(model, self.views, weights.ties(), unwrapped)
            self._rearrangement = conversion.rearrangement
        if self._rearrangement:
            self.views = self._rearrangement.apply(self.views, writing=True)

    def given(self, own: list[str]) -> list[str]:
        return self._rearrangement.results_of(set(own)) if self._rearrangement else own

    def own(self, given: Collection[str]) -> Collection[str]:
        return self._rearrangement.sources_of(set(given)) if self._rearrangement else given


def _converted(
    module: Any,
    layout: Mapping[str, Any],
    values: Mapping[str, Any],
    ties: Ties,
    weights: Weights,
    unwrap: Callable[[Any], Any],
) -> Checkpoint:
    """Converts `values`, laid out as `layout` is. Unless they are a dict, they are made lazily."""
    is_lazy = not isinstance(values, dict)
    if not _is_of_transformers(model := unwrap(module)):
        return Checkpoint(iter(values.items()) if is_lazy else dict(values), weights.ranks())
    conversion = _conversion(model, layout, ties, unwrap)
    pairs = conversion.rearrangement.each(values)
    kept = filter(lambda pair: pair[0] not in conversion.tied_away, pairs)
    return Checkpoint(kept if is_lazy else dict(kept), weights.ranks(), conversion.outline)


def _is_of_transformers(module: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(library, "PreTrainedModel", ()))


def _conversion(
    model: Any, tensors: Mapping[str, Any], ties: Ties, unwrap: Callable[[Any], Any]
) -> "Conversion":
    if "transformers.core_model_loading" not in sys.modules:
        raise InvalidArgumentError(
            f"transformers {sys.modules['transformers'].__version__} has no tables of its "
            "checkpoints' names; use release 5 or later, or give model.state_dict()"
        )
    from rdmad._transformers import Conversion

    conversion = _conversions.get(model)
    if conversion is None or not conversion.fits(model, tensors, ties):
        conversion = _conversions[model] = Conversion(model, tensors, ties, unwrap)
    return conversion


def _refuse_trained_outside(weights: Weights, adapter: "Rearrangement") -> None:
    """Refuses a trained weight outside the adapter, which readers would never get (CURRENT)."""
    twins = {name for tie in weights.ties() if not adapter.dropped.issuperset(tie) for name in tie}
    if left := sorted(adapter.dropped.intersection(weights.trained()) - twins):
        raise InvalidArgumentError(
            f"tensor {left[0]!r} is being trained, and is no part of the adapter; list its module "
            "in modules_to_save, freeze it, or push the model merged"
        )
