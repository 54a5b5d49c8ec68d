"""Lets the official wheels of Megatron-Core and Megatron-Bridge run on a CPU. Import this first.

Megatron is told that its GPU is the CPU. No parameter, process group or wrapper is changed.
"""

import contextlib
import functools
import importlib.machinery
import sys
import types
import typing
import warnings
from unittest import mock

import torch
import typing_extensions

# All that Bridge imports, and that needs a GPU or is too large to install for a test.
_ABSENT = ("modelopt", "transformer_engine")


def _import_megatron():
    if sys.version_info < (3, 12):  # It declares 3.12, and these two are all that it uses of it.
        typing.override = typing_extensions.override
        warn = warnings.warn
        warnings.warn = lambda *args, skip_file_prefixes=(), **options: warn(*args, **options)
    with mock.patch("torch.compile", lambda function, **_: function):  # It would need minutes.
        import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401


def _take_the_cpu_for_a_gpu():
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction
    from megatron.core.transformer.moe import token_dispatcher

    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda self, *_, **__: self
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.stream = mock.MagicMock()
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_the_cpu
    # These look for Transformer Engine's classes, and fail where it is not installed.
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    # Its cache is by CUDA device.
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: self._get_emb_and_scale(
        length, offset
    )


def _already_on_the_cpu(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


class _Absent(types.ModuleType):
    """Any name can be imported from it, or subclassed. None does anything."""

    __path__ = ()
    __version__ = "2.14.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _AbsentClass(name, (), {}))
        return getattr(self, name)


class _AbsentClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _AbsentClass(name, (), {})


class _AbsentFinder:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, module):
        pass


@functools.cache
def _import_bridge():
    from megatron.core.extensions import transformer_engine as layers

    del sys.modules["megatron.bridge"]
    # Without Transformer Engine, Megatron has None or a mock for classes that Bridge extends.
    absent = {
        name: _AbsentClass(name, (), {})
        for name, value in vars(layers).items()
        if name.startswith("TE") and (value is None or isinstance(value, mock.Mock))
    }
    with (
        mock.patch.multiple(layers, **absent),
        mock.patch.object(sys, "meta_path", [*sys.meta_path, _AbsentFinder()]),
    ):
        return importlib.import_module("megatron.bridge")


def install_bridge(is_installed=True):
    """Megatron-Bridge is slow to import, so it counts as not installed until this is called."""
    sys.modules["megatron.bridge"] = _import_bridge() if is_installed else None


_import_megatron()
_take_the_cpu_for_a_gpu()
install_bridge(False)
