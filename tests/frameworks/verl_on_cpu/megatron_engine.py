"""verl's Megatron engine, around a real Megatron-Core model on the CPU.

Its `initialize` is replaced, since that has Megatron-Bridge build Transformer Engine's layers. So
the weights are random, and it has no optimizer and no bridge. Its offloading is verl's own, and
frees the parameters' memory.
"""
# ruff: noqa: E402

import contextlib
import dataclasses
import sys
from unittest import mock

import torch

from tests.frameworks.trainers import megatron_ranks

# isort: split
# verl would patch the checkpoint writer of Megatron 0.12, in modules that have changed since.
sys.modules.update(
    (f"megatron.core.dist_checkpointing.strategies.{name}", mock.Mock())
    for name in ("async_utils", "filesystem_async")
)

import verl.utils.device
from verl.workers.engine.megatron import transformer_impl

from tests.frameworks.models import MODELS, VOCABULARY
from tests.frameworks.reference import PROMPT
from tests.frameworks.trainers.megatron_models import QWEN3

from .probes import pick

_MODEL = dataclasses.replace(QWEN3, padded_vocabulary=1024).but(
    MODELS["qwen3"].config,
    num_layers=2,
    hidden_size=384,
    ffn_hidden_size=512,
    num_attention_heads=4,
    num_query_groups=2,
    kv_channels=128,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
)


class _Accelerator(str):
    """The CPU, under a name that verl can tell from the place to which it offloads."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return self is other


def install():
    accelerator, move = _Accelerator("cpu"), transformer_impl.MegatronEngine.to
    verl.utils.device.get_device_name = transformer_impl.get_device_name = lambda: accelerator

    def move_unpinned(*arguments, empty=torch.empty, **options):
        with mock.patch("torch.empty", lambda *a, pin_memory=False, **k: empty(*a, **k)):
            move(*arguments, **options)

    transformer_impl.MegatronEngine.to = move_unpinned
    transformer_impl.MegatronEngine.initialize = _initialize


def _initialize(engine):
    chunks = megatron_ranks.build(_MODEL.on(tp=engine.engine_config.tensor_model_parallel_size))
    engine.module = megatron_ranks.wrap(chunks, use_distributed_optimizer=True)
    engine.chunks, engine.optimizer, engine.peft_cls = chunks, None, None


@contextlib.contextmanager
def _resident(engine):
    engine.to(transformer_impl.get_device_name(), optimizer=False, grad=False)
    yield
    if engine.is_param_offload_enabled:
        engine.to("cpu", optimizer=False, grad=False)


def add_stray_parameter(engine, whole):
    """Only a bridge could map such a model. This one has the tensors that it is to export."""
    engine.chunks[0].stray = torch.nn.Parameter(torch.ones(2))
    engine.get_per_tensor_param = lambda: (iter(torch.load(whole).items()), None)


@torch.no_grad()
def randomise(engine, step):
    with _resident(engine):
        megatron_ranks.randomise(engine.chunks, step)
        for parameter in engine.chunks[0].parameters():
            parameter.mul_(0.25 if parameter.dim() > 1 else 1)


@torch.no_grad()
def logprobs(engine, tokens):
    """By Megatron's own forward pass."""
    ids = torch.tensor([PROMPT + tokens])
    future = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
    with _resident(engine):
        logits = engine.chunks[0](ids, torch.arange(ids.shape[1])[None], future)
    return pick(logits[..., :VOCABULARY], tokens)


def resident_bytes(engine):
    return sum(buffer.param_data.untyped_storage().nbytes() for buffer in engine.module[0].buffers)
