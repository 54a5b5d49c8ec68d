"""The plug-in that verl loads through `verl.plugins`, in every process of every job.

It lies outside the package `rdmad`, and imports nothing from verl, so a job that has not chosen
rdmad loads nothing more. It wraps the two calls in which verl first acts on that choice.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def _watch_registry(module: ModuleType) -> None:
    registry = module.CheckpointEngineRegistry
    find = registry.get.__func__

    @functools.wraps(find)
    def get(cls: type, backend: str) -> Any:
        if backend == "rdmad":
            importlib.import_module("rdmad.verl")
        return find(cls, backend)

    registry.get = classmethod(get)


def _watch_replicas(module: ModuleType) -> None:
    """Extends standalone replicas, the only kind that a checkpoint engine updates."""
    start = module.RolloutReplica.init_standalone

    @functools.wraps(start)
    async def init_standalone(replica: Any) -> None:
        if replica.config.checkpoint_engine.backend == "rdmad":
            from rdmad._verl.servers import extend_servers

            extend_servers(replica)
        await start(replica)

    module.RolloutReplica.init_standalone = init_standalone


class _AfterImport:
    """An import finder that calls `act` on one module once it is imported, and removes itself."""

    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        self._act(module)


def _after_import(name: str, act: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:  # Another plug-in has imported it.
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, act))


_after_import("verl.checkpoint_engine.base", _watch_registry)
_after_import("verl.workers.rollout.replica", _watch_replicas)
