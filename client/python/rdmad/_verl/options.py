"""What a verl job's configuration asks of rdmad."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rdmad._arguments import DEFAULT_TIMEOUT, seconds, text
from rdmad._errors import InvalidArgumentError
from rdmad._serving.request import _check_flag

SETTING = "actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.rdmad"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """docs/verl.md describes the fields."""

    model: str = "policy"
    timeout: float = DEFAULT_TIMEOUT
    gather: bool = False

    def __post_init__(self) -> None:
        text("model", self.model)
        seconds(self.timeout)
        _check_flag("gather", self.gather)

    @staticmethod
    def read(given: Mapping[str, Any]) -> "Options":
        known = {field.name for field in dataclasses.fields(Options)}
        if unknown := set(given) - known:
            raise InvalidArgumentError(
                f"{SETTING} has no option {sorted(unknown)}; give some of {sorted(known)}"
            )
        return Options(**given)

    @staticmethod
    def of(engine_config: Any) -> "Options":
        """Reads the options from verl's `rollout.checkpoint_engine`."""
        return Options.read(engine_config.engine_kwargs.get("rdmad", {}))


def serves_adapter(model_config: Any) -> bool:
    """Whether the policy is a LoRA adapter over frozen weights. verl has two settings for that."""
    lora = model_config.get("lora") or {}
    return bool((model_config.get("lora_rank") or lora.get("rank")) and not lora.get("merge"))
