"""A custom weight loader for SGLang. docs/sglang.md is the guide."""

import json
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from rdmad._errors import InvalidArgumentError

__all__ = ["LOAD_FORMAT", "load_weights", "request"]

LOAD_FORMAT = "rdmad.sglang.load_weights"

_NAME = "rdmad.request"
_updaters: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def request(
    model: str,
    version: int,
    *,
    install: bool = True,
    run: str | None = None,
    strict: bool = True,
    timeout: float = 300,
) -> list[tuple[str, Any]]:
    """Returns the `named_tensors` for update_weights_from_tensor: one small tensor.

    Args:
        install: If false, the workers only start to fetch the version, and return at once.
        strict: If false, the version may lack some parameters, which then keep their values.
    """
    import torch

    fields = {"model": model, "version": version, "run": run, "strict": strict, "timeout": timeout}
    text = json.dumps([fields, install])
    return [(_NAME, torch.tensor(list(text.encode()), dtype=torch.uint8))]


def load_weights(model: Any, named_tensors: Iterable[tuple[str, Any]]) -> None:
    """SGLang calls this in each worker."""
    from rdmad._serving.engine import Engine
    from rdmad._serving.request import Request
    from rdmad._serving.updater import Updater

    given = dict(named_tensors)
    if list(given) != [_NAME]:
        raise InvalidArgumentError(f"with {LOAD_FORMAT}, send only rdmad.sglang.request(...)")
    fields, install = json.loads(bytes(given[_NAME].tolist()))
    if model not in _updaters:
        _updaters[model] = Updater(Engine(weakref.proxy(model), *_find_groups()))
    if install:
        _updaters[model].install(Request(**fields))
    else:
        _updaters[model].stage(Request(**fields), wait=False)


def _find_groups() -> list[Any]:
    """Pipeline stages get the request one after another, so only those of one stage can confer."""
    parallel = sys.modules.get("sglang.srt.distributed.parallel_state")
    is_ready = parallel is not None and parallel.model_parallel_is_initialized()
    return [parallel.get_tp_group().cpu_group] if parallel and is_ready else []
