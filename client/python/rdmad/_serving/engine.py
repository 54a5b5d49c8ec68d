"""What an adapter says about one model in one rank of its engine."""

import contextlib
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import Any

import torch

# Made by the engine unless the checkpoint has them.
_KV_SCALES = tuple(
    f"{kind}_{what}" for kind in ("q", "k", "v", "prob") for what in ("scale", "zero_point")
)
_COMPUTED = ("input_scale_ub", "inv_freq", "cos_cached", "sin_cached", "cos_sin_cache")


class Engine:
    """This will do for a model whose loader may simply run again.

    The model's parameters and buffers are its *slots*, and go by their dotted names.

    Args:
        groups: A process group on the CPU for each axis of the replica's ranks.

    Attributes:
        sees_all_ranks: Whether the ranks of `groups` hold all of the model between them.
        folder: The checkpoint that a cold start would load, if it is on this node.
        draft: The speculative model.
        is_in_targets_checkpoint: Of a draft: its weights come with the target's, as MTP's do.
    """

    def __init__(self, model: Any, *groups: Any) -> None:
        self.model = model
        self.groups = groups
        self.sees_all_ranks = True
        self.folder: Path | None = None
        self.draft: Engine | None = None
        self.is_in_targets_checkpoint = False

    @property
    def device(self) -> Any:
        """Where the loader should be given its tensors."""
        on_gpu = (slot.device for slot in self.model.parameters() if slot.is_cuda)
        return next(on_gpu, torch.device("cpu"))

    def slots(self) -> dict[str, Any]:
        """A tied one is here under each of its names."""
        return {
            **dict(self.model.named_parameters(remove_duplicate=False)),
            **dict(self.model.named_buffers(remove_duplicate=False)),
        }

    def load(self, weights: Iterable[tuple[str, Any]]) -> None:
        """Runs the engine's loader, within `rehearsing` or `reloading`."""
        self.model.load_weights(weights)

    def check(self) -> None:
        """Raises if the model cannot be updated now. Called before staging and before writing."""

    def layout(self) -> Hashable:
        """Changes whenever the loader would put the same tensors elsewhere."""
        return None

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the slots have the layout that the loader fills. They may be meta tensors."""
        return contextlib.nullcontext()

    def would_lose(self, slot: Any) -> str | None:
        """In a rehearsal: why a real load would lose the write that is being made now, if so."""
        del slot
        return None

    def is_required(self, name: str) -> bool:
        """In a rehearsal: whether a slot needs filling, where no checkpoint shows that."""
        path, _, key = name.rpartition(".")
        layer = self.model.get_submodule(path)
        if key in _KV_SCALES or key.endswith(_COMPUTED):
            return False
        if key in layer._parameters:
            return True
        is_private = key.startswith("_") or key in layer._non_persistent_buffers_set
        return not is_private and bool(layer._buffers[key].is_floating_point())

    def published_dtype(self, name: str) -> Any | None:
        """Of a slot that the engine widens as it loads, where no checkpoint shows that."""
        del name
        return None

    def borrowed(self) -> Collection[str]:
        """The slots that another model loads, as the target does a draft's embeddings."""
        return ()

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        """Which of the slots that a partial version leaves unfilled would lose their values."""
        del unfilled, touched
        return []

    def destinations(self) -> dict[str, Any]:
        """The memory that may be written in the loader's place, within `reloading`.

        Each is a slot as the loader would see it. Any other slot is left to the loader.
        """
        return self.slots()

    def kept_as_loaded(self) -> dict[str, Any]:
        """Slots, beyond `destinations`, that still hold what the loader wrote after a reload."""
        return {}

    def reloading(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the writes, and converts them for the kernels afterwards.

        If the block raises, this must leave the model in a state from which it can be reloaded.
        """
        return contextlib.nullcontext()
