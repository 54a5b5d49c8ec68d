"""The workers of one vLLM engine, each in a process that is kept for the next test's."""

import hashlib
import os
import traceback

import pytest
import torch

import rdmad
from tests.frameworks.skips import Gap
from tests.frameworks.vllm_on_cpu import IS_OLD
from tests.frameworks.vllm_workers import start_worker
from tests.python.helpers import bits
from tests.python.ranks import Ranks

LAYOUTS = {
    "tp1": {},
    "tp2": {"tensor_parallel_size": 2},
    "ep2": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pp2": {"pipeline_parallel_size": 2},
}
MODES = [pytest.param("direct", marks=Gap.NO_DIRECT_RELOAD.mark(IS_OLD)), "layerwise"]

_worker = None  # In a rank's process.


def _start(folder, socket, arguments):
    global _worker
    _worker = None
    os.environ["RDMAD_SOCKET"] = str(socket)
    _worker = start_worker(folder, **arguments)


def _on_worker(function, *arguments):
    return function(_worker, *arguments)


def _catching(function, *arguments):
    try:
        return function(*arguments), None
    except Exception as error:
        traceback.print_exc()
        return None, error if isinstance(error, rdmad.Error) else RuntimeError(repr(error))


def _call(worker, method, options):
    return getattr(worker, method)(**options)


def _held(worker):
    """Yields all that the target and the draft compute with, whether loaded or derived."""
    runner = worker.model_runner
    drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
    for role, model in {"": runner.get_model(), "draft.": getattr(drafter, "model", None)}.items():
        for prefix, layer in model.named_modules(remove_duplicate=False) if model else ():
            for key, value in (vars(layer) | layer._parameters | layer._buffers).items():
                if isinstance(value, torch.Tensor) or key.endswith("_scale_float"):
                    yield f"{role}{prefix}.{key}", value


def _digest(value):
    if not isinstance(value, torch.Tensor):
        return value
    content = "meta" if value.is_meta else hashlib.sha1(bits(value).numpy()).hexdigest()
    return str(value.dtype), tuple(value.shape), value.stride(), content


def _state(worker):
    return {name: _digest(value) for name, value in _held(worker)}


def _addresses(worker):
    model = worker.model_runner.get_model()
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


class Workers:
    def __init__(self, size, store):
        self.size = size
        self.is_usable = True  # False once a rank has died or hung.
        self._ranks = Ranks(size, store)

    def close(self):
        self._ranks.__exit__()

    def start(self, folder, socket, arguments):
        self._run(_start, folder, socket, arguments)

    def run(self, function, *arguments):
        """Returns each rank's `function(worker, *arguments)`. All must raise, or none (WHOLE)."""
        return self._run(_on_worker, function, *arguments)

    def call(self, method, **options):
        return self.run(_call, method, options)

    def state(self):
        """A digest of each tensor of each rank."""
        return self._merged(_state)

    def addresses(self):
        """CUDA graphs would have captured these."""
        return self._merged(_addresses)

    def _merged(self, function):
        return {(r, k): v for r, held in enumerate(self.run(function)) for k, v in held.items()}

    def _run(self, function, *arguments):
        self.is_usable = False
        results, errors = zip(*self._ranks.run(_catching, function, *arguments), strict=True)
        assert all(errors) or not any(errors), f"only some ranks failed: {errors}"
        self.is_usable = True
        if any(errors):
            raise errors[0]
        return list(results)


class WorkerPool:
    def __init__(self, tmp_path_factory):
        self._folders = tmp_path_factory
        self._by_size = {}
        self.cold_states = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for workers in self._by_size.values():
            workers.close()

    def start(self, folder, socket, **arguments):
        """They replace the last workers of that number."""
        size = arguments.get("tensor_parallel_size", 1) * arguments.get("pipeline_parallel_size", 1)
        if size in self._by_size and not self._by_size[size].is_usable:
            self._by_size.pop(size).close()
        if size not in self._by_size:
            self._by_size[size] = Workers(size, self._folders.mktemp("ranks") / "store")
        self._by_size[size].start(folder, socket, arguments)
        return self._by_size[size]


class Vllm:
    """Starts workers on the table's models, beside one daemon."""

    def __init__(self, pool, checkpoints, daemon):
        self._pool, self._checkpoints, self._daemon = pool, checkpoints, daemon

    def start(self, model, step=0, layout="tp1", **arguments):
        """With rdmad's worker extension. `arguments` are as for `start_worker`.

        Args:
            step: Of the weights in its folder. With None, that has none.
        """
        arguments |= LAYOUTS[layout] | {"worker_extension_cls": "rdmad.vllm.WorkerExtension"}
        saved = self._checkpoints
        folder = saved.without_weights(model) if step is None else saved(model, step)
        return self._pool.start(folder, self._daemon.socket, **arguments)

    def cold(self, model, step, layout="tp1", **arguments):
        """The state that vLLM's default loader gives. Ask before starting the test's workers."""
        key = repr((model, step, layout, arguments))
        if key not in self._pool.cold_states:
            folder = self._checkpoints(model, step)
            workers = self._pool.start(folder, "", **LAYOUTS[layout], **arguments)
            self._pool.cold_states[key] = workers.state()
        return self._pool.cold_states[key]


def differences(state, expected):
    """The names of what differs. Much shorter to read than both states."""
    return sorted(k for k in state.keys() | expected.keys() if state.get(k) != expected.get(k))
