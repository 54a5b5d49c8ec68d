"""What an actor pushes, from whichever training engine verl has given it."""

import collections
import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from rdmad import megatron
from rdmad._errors import Error, FailedPreconditionError, FallbackWarning, UsageWarning
from rdmad._push import PushHandle
from rdmad._serving.checkpoint import specs_of_folder
from rdmad._serving.ranks import agree
from rdmad._verl.options import serves_adapter

_CASTS = ("bfloat16", "float16")
# With `quantization=fp8`, verl's servers hold their linear layers, except routers, in block FP8. A
# server refuses a version that quantises other layers.
_FP8 = {
    "*.eh_proj.weight": None,
    "*_proj.weight": "block",
    "*_proj_with_mqa.weight": "block",
    "*.experts.*.w[123].weight": "block",
}


@dataclasses.dataclass(frozen=True)
class Form:
    """The form in which the rollout servers hold the policy."""

    dtype: str
    is_fp8: bool
    is_adapter: bool

    @staticmethod
    def of(rollout_config: Any, model_config: Any) -> "Form":
        is_fp8 = rollout_config.quantization == "fp8"
        return Form(rollout_config.dtype, is_fp8, serves_adapter(model_config))


class Actor:
    """One rank's training engine. Every rank must make the same calls."""

    def __init__(self, engine: Any, form: Form) -> None:
        self._engine, self._form = engine, form
        self._strategy: str = engine.engine_config.strategy
        self._is_fsdp = self._strategy in ("fsdp", "fsdp2")
        if form.is_adapter and not self._is_fsdp:
            raise FailedPreconditionError(
                f"rdmad cannot push a LoRA adapter alone from verl's {self._strategy} engine; set "
                "actor_rollout_ref.model.lora.merge=true"
            )

    def push(self, push: Callable[..., PushHandle]) -> PushHandle | None:
        """Calls `push`, which takes the tensors and options of `Client.push`.

        Returns None if another rank pushes everything.
        """
        push = functools.partial(push, fp8=_FP8 if self._form.is_fp8 else None)
        with self._readable():
            if self._shards is None:  # Push uncast, since nothing says what must stay in fp32.
                whole, _ = self._engine.get_per_tensor_param()
                return push_gathered(push, whole, is_first=torch.distributed.get_rank() == 0)
            dtype = self._form.dtype if self._form.dtype in _CASTS else None
            if self._form.is_adapter:
                return push(self._shards, dtype=dtype, lora="adapter")
            with warnings.catch_warnings():  # A rank may hold none of the fp32 tensors.
                warnings.filterwarnings("ignore", "the dtype pattern", UsageWarning)
                return push(self._shards, dtype=dict.fromkeys(self._wide) | {"*": dtype})

    @functools.cached_property
    def _wide(self) -> list[str]:
        return _published_in_fp32(Path(self._engine.model_config.local_path))

    @functools.cached_property
    def _shards(self) -> Any:
        """What to push, or None, on all ranks alike, if verl must gather the weights."""
        if self._is_fsdp:
            return self._engine.module
        if self._strategy != "megatron":
            obstacle = f"rdmad does not know the shards of verl's {self._strategy} engine"
        elif self._engine.peft_cls is not None:
            obstacle = "only Megatron-Bridge can merge its LoRA layers"
        else:
            try:
                agree([torch.distributed.group.WORLD], self._check_megatron)
                return megatron.shards(self._engine.module, self._engine.model_config.hf_config)
            except Error as error:
                obstacle = str(error)
        message = f"verl gathers the weights for the first actor to push: {obstacle}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return None

    def _check_megatron(self) -> None:
        megatron.shards(self._engine.module, self._engine.model_config.hf_config).look()

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        """Brings offloaded weights to the GPU, except FSDP shards, which need only a copy."""
        from verl.utils.device import get_device_name, get_torch_device

        engine = self._engine
        is_plain = self._is_fsdp and not (self._form.is_fp8 or engine.model_config.lora_rank)
        must_move = engine.is_param_offload_enabled and not is_plain
        if must_move:
            engine.to(get_device_name(), model=True, optimizer=False, grad=False)
        try:
            if self._strategy == "megatron":
                _finish_step(engine.module)
            get_torch_device().synchronize()  # verl does not wait for its offload copies.
            yield
        finally:
            if must_move:
                engine.to("cpu", model=True, optimizer=False, grad=False)


def push_gathered(
    push: Callable[..., PushHandle], tensors: Iterable[tuple[str, Any]], *, is_first: bool
) -> PushHandle | None:
    """Pushes from the first actor. The others drain the generator, which runs collectives."""
    if is_first:
        return push(tensors)
    collections.deque(tensors, maxlen=0)
    return None


def _finish_step(chunks: list[Any]) -> None:
    """Finishes the gather that `overlap_param_gather` leaves to the next forward pass."""
    for chunk in chunks:
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)


def _published_in_fp32(folder: Path) -> list[str]:
    """Returns patterns for the tensors that a mostly narrower checkpoint keeps in fp32."""
    specs = specs_of_folder(folder) or {}
    wide = [name for name, (dtype, _) in specs.items() if dtype == torch.float32]
    if 2 * len(wide) > len(specs):
        return []
    return sorted({re.sub(r"\.\d+\.", ".*.", name) for name in wide})
