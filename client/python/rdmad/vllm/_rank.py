"""What rdmad keeps in one of vLLM's workers."""

import dataclasses
from typing import Any

from rdmad._serving.follower import Follower
from rdmad._serving.request import Request, StartUp, parse
from rdmad._serving.updater import Updater
from rdmad.vllm._serving_model import Target

_KEY = "_rdmad"


class Rank:
    """Stored on the model, the only object that vLLM's loader, worker and transfer engine share.

    So a replica keeps one connection, and the daemon sees the same reader from start-up on.
    """

    def __init__(self, updater: Updater, start_up: StartUp | None = None) -> None:
        self.updater = updater
        self._start_up = start_up
        self._follower: Follower | None = None
        self._runner: Any = None
        vars(updater.engine.model)[_KEY] = self

    @staticmethod
    def of_worker(worker: Any) -> "Rank":
        runner = worker.model_runner
        return Rank.of_model(runner.get_model(), worker.vllm_config, runner)

    @staticmethod
    def of_model(model: Any, vllm_config: Any, runner: Any = None) -> "Rank":
        """Returns the Rank of a loaded model. Without `runner`, it may not know of a draft."""
        rank: Rank | None = vars(model).get(_KEY)
        if rank is None:
            rank = Rank(Updater(Target(model, vllm_config, runner)))
        elif not isinstance(rank.updater.engine, Target) or (runner and not rank._runner):
            rank.updater.rebind(Target(model, vllm_config, runner))
        rank._runner = rank._runner or runner
        return rank

    @property
    def follower(self) -> Follower:
        """The Follower. All ranks must make their first access together."""
        assert self._start_up is not None
        if self._follower is None:
            self._follower = Follower(self.updater, self._start_up, self._start_up.replica)
        return self._follower

    def stage(self, options: dict[str, Any], *, wait: bool) -> bool:
        return self.updater.stage(parse(Request, options), wait=wait)

    def install(self, options: dict[str, Any]) -> dict[str, Any]:
        return dataclasses.asdict(self.updater.install(parse(Request, options)))
