"""The model loader behind --load-format rdmad."""

import contextlib
import dataclasses
import logging
from typing import Any, ClassVar

from vllm import distributed
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from rdmad._errors import InvalidArgumentError
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, Served, StartUp, parse
from rdmad._serving.updater import Updater
from rdmad.vllm._model import NewModel, replica_groups
from rdmad.vllm._rank import Rank

_log = logging.getLogger("rdmad")


class Loader(BaseModelLoader):
    # The folder and the version of this process's target. vLLM makes another loader for its draft.
    _target: ClassVar[tuple[str, Served | None]] = ("", None)

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._start_up = parse(StartUp, load_config.model_loader_extra_config or {})

    def download_model(self, model_config: Any) -> None:
        pass

    def load_model(self, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        if self._start_up.follow:
            _check_can_follow(vllm_config.parallel_config)
            # Each data-parallel engine of a dense model is a replica.
            index = vllm_config.parallel_config.data_parallel_index
            if index > 0 and (replica := self._start_up.replica):
                self._start_up = dataclasses.replace(self._start_up, replica=f"{replica}-{index}")
        return super().load_model(vllm_config, model_config, *args, **kwargs)

    def load_weights(self, model: Any, model_config: Any) -> None:
        if _is_draft(model_config):
            self._load_draft(model, model_config)
            return
        # Experts may be spread over data-parallel ranks, which must then start from one version.
        groups = *replica_groups(), distributed.get_dp_group().cpu_group
        updater = Updater(NewModel(model, model_config, *groups))
        updater.is_reader = not self._start_up.follow
        if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
            agree(groups, lambda: self._tie_unless_pushed(updater))
        updater.start(self._start_up)
        Rank(updater, self._start_up)
        Loader._target = model_config.model, updater.serving

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **_: Any) -> None:
        """Implements `reload_weights`, as after a deep sleep.

        Includes a draft in the checkpoint.
        """
        if not _is_draft(model_config):
            Rank.of_model(model, vllm_config).updater.start(self._start_up)

    def _tie_unless_pushed(self, updater: Updater) -> None:
        """Ties the head again unless the version has one. vLLM untied it for the folder's sake."""
        from vllm.model_executor.model_loader.weight_tying import _get_untied_lm_head

        asked, model = self._start_up, updater.engine.model
        contents = updater.client().describe(
            asked.model, version=asked.version, run=asked.run, timeout=asked.timeout
        )
        names = [*contents.tensors, *contents.aliases]
        untied = _get_untied_lm_head(model)
        if untied is not None and not any(name.endswith("lm_head.weight") for name in names):
            untied.tie(model)

    def _load_draft(self, model: Any, model_config: Any) -> None:
        start_up, (folder, served) = self._start_up, Loader._target
        group = distributed.get_tp_group().cpu_group
        updater = Updater(NewModel(model, model_config, group, is_draft=True))
        updater.is_reader = False
        with contextlib.closing(updater):
            if start_up.draft_model is not None:
                updater.start(Request(model=start_up.draft_model, timeout=start_up.timeout))
                return
            if model_config.model == folder and served is not None:
                try:
                    updater.install(start_up.at(served))
                except InvalidArgumentError as error:
                    _log.warning("The draft is loaded from its folder, since %s", error)
                else:
                    return
        get_model_loader(LoadConfig()).load_weights(model, model_config)


def _is_draft(model_config: Any) -> bool:
    return bool(model_config.runner_type == "draft")


def _check_can_follow(parallel: Any) -> None:
    if parallel.enable_eplb:
        why = "vLLM cannot update experts that EPLB moves"
    elif distributed.get_dp_group().world_size > 1:
        why = "data-parallel engines that share experts cannot agree on a step by themselves"
    elif parallel.distributed_executor_backend == "external_launcher":
        why = "the external launcher's engines cannot agree on a step by themselves"
    else:
        return
    raise InvalidArgumentError(f"this server cannot follow, since {why}; leave follow out")
