"""Makes a rank's updater and follower, from the models that SGLang has loaded."""

import logging
from typing import Any

from rdmad._errors import FailedPreconditionError, InvalidArgumentError
from rdmad._serving.follower import Follower
from rdmad._serving.request import StartUp
from rdmad._serving.updater import Updater
from rdmad.sglang import _NAME
from rdmad.sglang._kv_scales import ScaleCheckingUpdater
from rdmad.sglang._loader import Loaded
from rdmad.sglang._model import ServingModel
from rdmad.sglang._scheduler import Scheduler

_log = logging.getLogger("rdmad")


def make_updater(
    scheduler: Scheduler, groups: list[Any], target: Loaded, drafts: list[Loaded]
) -> Updater:
    args = scheduler.args
    if args.enable_dp_attention_local_control_broadcast:
        raise InvalidArgumentError(
            "with --enable-dp-attention-local-control-broadcast the ranks cannot switch at one "
            "step; leave it out"
        )
    if args.load_format == _NAME and target.updater is None:
        raise FailedPreconditionError(
            f"SGLang has passed over --load-format {_NAME} for this model, and read its files; use "
            "--custom-weight-loader, and update the server once it has started"
        )
    engine = ServingModel(target.runner, target.layers, groups, scheduler.refuse_update)
    engine.sees_all_ranks = scheduler.stages == 1
    if len(drafts) == 1 and scheduler.stages == 1:
        runner, layers = drafts[0].runner, drafts[0].layers
        engine.draft = ServingModel(runner, layers, groups, scheduler.refuse_update, engine)
        paths = {each.model_config.model_path for each in (runner, target.runner)}
        engine.draft.is_in_targets_checkpoint = len(paths) == 1
    elif drafts:
        _log.warning("A draft in several runners or stages is not updated")
    if target.updater is None:
        return ScaleCheckingUpdater(engine)
    target.updater.rebind(engine)
    return target.updater


def make_follower(scheduler: Scheduler, updater: Updater, options: StartUp) -> Follower:
    if scheduler.stages > 1:
        raise InvalidArgumentError(
            "a server with pipeline stages cannot follow; leave follow out, and send it updates"
        )
    updater.engine.check()
    scheduler.refuse_stale_caches(options)
    name, index = options.replica, scheduler.replica_index
    if name is not None and index is not None:
        name = f"{name}-{index}"
    return Follower(updater, options, name)
