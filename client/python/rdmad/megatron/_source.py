"""A Megatron model as a source of checkpoints."""

import weakref
from collections.abc import Sequence
from typing import Any

from rdmad._arguments import text
from rdmad._checkpoint import Checkpoint, Source
from rdmad.megatron import _settings
from rdmad.megatron._plan import Plan
from rdmad.megatron._stage import Stage
from rdmad.megatron._target import target_of
from rdmad.megatron._weights import weights_of

# Keyed by a rank's first chunk, so that a source created anew at each step reuses its plan.
_plans: weakref.WeakKeyDictionary[Any, Plan] = weakref.WeakKeyDictionary()


class MegatronSource(Source):
    def __init__(self, chunks: Any, hf_config: Any, leave_out: Sequence[str]) -> None:
        self._stage = Stage(chunks)
        self._target = target_of(hf_config, self._stage.config.params_dtype)
        patterns = leave_out if isinstance(leave_out, list | tuple) else [leave_out]
        self._leave_out = [text("a pattern of leave_out", pattern) for pattern in patterns]

    def look(self) -> Checkpoint:
        stage, target = self._stage, self._target
        _settings.check(stage, target)
        stage.check_gathered()
        weights = weights_of(stage, self._leave_out)
        plan = _plans.get(stage.models[0])
        if plan is None or not plan.fits(weights, target):
            plan = _plans[stage.models[0]] = Plan(stage, weights, target)
        return Checkpoint(plan.apply(weights), stage.ranks(), target.outline)
