"""The interface through which an adapter describes one model, on one rank of its engine."""

import contextlib
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import Any

import torch

# Slots that the engine computes itself, unless the checkpoint has them.
_KV_SCALES = tuple(
    f"{kind}_{what}" for kind in ("q", "k", "v", "prob") for what in ("scale", "zero_point")
)
_COMPUTED = ("input_scale_ub", "inv_freq", "cos_cached", "sin_cached", "cos_sin_cache")


class Engine:
    """One model of an engine. The defaults suit a model whose loader can simply run again.

    The model's parameters and buffers are its *slots*, and go by their dotted names.

    Args:
        groups: A CPU process group for each axis of the replica's ranks.

    Attributes:
        sees_all_ranks: Whether the ranks of `groups` together hold the whole model.
        folder: The checkpoint that a cold start would load, if it is on this node.
        draft: The draft model of speculative decoding, if any.
        is_in_targets_checkpoint: For a draft: its weights come with the target's, as MTP's do.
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
        """The device on which the loader should be given its tensors."""
        on_gpu = (slot.device for slot in self.model.parameters() if slot.is_cuda)
        return next(on_gpu, torch.device("cpu"))

    def slots(self) -> dict[str, Any]:
        """Returns the slots by name. A tied slot appears under each of its names."""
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
        """Returns a value that changes whenever the loader would put the same tensors elsewhere."""
        return None

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the slots (possibly meta tensors) have the loader's layout."""
        return contextlib.nullcontext()

    def would_lose(self, slot: Any) -> str | None:
        """In a rehearsal: returns why a real load would lose the current write, or None."""
        del slot
        return None

    def is_required(self, name: str) -> bool:
        """In a rehearsal: whether a slot must be filled. Used if no checkpoint shows that."""
        path, _, key = name.rpartition(".")
        layer = self.model.get_submodule(path)
        if key in _KV_SCALES or key.endswith(_COMPUTED):
            return False
        if key in layer._parameters:
            return True
        is_private = key.startswith("_") or key in layer._non_persistent_buffers_set
        return not is_private and bool(layer._buffers[key].is_floating_point())

    def published_dtype(self, name: str) -> Any | None:
        """Returns the checkpoint's usual dtype for a slot that the engine widens as it loads.

        Used if no checkpoint shows that dtype.
        """
        del name
        return None

    def borrowed(self) -> Collection[str]:
        """Returns the slots that another model loads, as a target loads its draft's embeddings."""
        return ()

    def cannot_keep(self, unfilled: list[str], touched: Collection[str]) -> list[str]:
        """Returns the `unfilled` slots that would lose their values if `touched` were reloaded."""
        del unfilled, touched
        return []

    def destinations(self) -> dict[str, Any]:
        """Returns the slots that may be written directly, bypassing the loader, in `reloading`.

        Each is in the layout that the loader would see. Other slots are left to the loader.
        """
        return self.slots()

    def kept_as_loaded(self) -> dict[str, Any]:
        """Returns slots, besides `destinations`, that a reload leaves as the loader wrote them."""
        return {}

    def reloading(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context for the writes, which then converts the weights for the kernels.

        If the block raises, the context must leave the model in a state that can be reloaded.
        """
        return contextlib.nullcontext()
