"""Refuses new KV scales if CUDA graphs have recorded the old ones as constants (WHOLE)."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from rdmad._destination import destination_of
from rdmad._errors import InvalidArgumentError
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request
from rdmad._serving.stager import Pending
from rdmad._serving.updater import Updater
from rdmad._versions import Contents
from rdmad._wants import Want, Wants

_GRAPHS = (
    *("decode_cuda_graph_runner", "prefill_cuda_graph_runner"),
    *("graph_runner", "piecewise_cuda_graph_runner"),  # Before 1.0.
)
_SLOTS = ("k_scale", "v_scale")
_NUMBERS = ("k_scale_float", "v_scale_float")
_IN_CHECKPOINTS = (
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    "k_proj.output_scale",
    "v_proj.output_scale",
)


class KvScales:
    """The KV-cache scales of a serving model's attention layers."""

    def __init__(self, runner: Any, layers: list[Any]) -> None:
        self._runner = runner
        self._layers = [layer for layer in layers if vars(layer).get(_NUMBERS[0]) is not None]
        self._recorded = self._list_numbers()

    @property
    def are_recorded(self) -> bool:
        has_graphs = any(getattr(self._runner, name, None) is not None for name in _GRAPHS)
        return has_graphs and bool(self._layers)

    def check(self, what: str) -> None:
        """Raises if the layers' scales now differ from those that CUDA graphs recorded."""
        if self.are_recorded and self._list_numbers() != self._recorded:
            raise InvalidArgumentError(
                f"{what} has other KV scales than the server's CUDA graphs have recorded; keep "
                "them fixed in training, or restart the server"
            )

    def unset(self, written: Collection[Any]) -> None:
        """Call before a load, since SGLang copies a lone `kv_scale` only to an unset `v_scale`."""
        for layer in set(self._layers).intersection(written):
            layer.v_scale.data.fill_(-1)

    def try_out(self, what: str, load: Callable[[], None]) -> None:
        """Checks the scales that `load` writes, and then puts the old ones back."""
        torch.get_device_module(self._runner.device).synchronize()  # A step may be reading them.
        slots = [getattr(layer, key).data for layer in self._layers for key in _SLOTS]
        values, numbers = [slot.clone() for slot in slots], self._list_numbers()
        try:
            load()
            for layer in self._layers:
                layer.quant_method.process_weights_after_loading(layer)
            self.check(what)
        finally:
            for slot, value in zip(slots, values, strict=True):
                slot.copy_(value)
            for layer, own in zip(self._layers, numbers, strict=True):
                vars(layer).update(own)

    def _list_numbers(self) -> list[dict[str, float]]:
        return [{key: vars(layer)[key] for key in _NUMBERS} for layer in self._layers]


class ScaleCheckingUpdater(Updater):
    """Checks a version's KV scales once it is staged, before any request is disturbed."""

    _checked: Pending | None = None

    def stage(self, request: Request, *, wait: bool, contents: Contents | None = None) -> bool:
        if not super().stage(request, wait=wait, contents=contents):
            return False
        try:
            agree(self.engine.groups, self._check_pending)
        except Exception:
            self.cancel()
            raise
        return True

    def cancel(self) -> None:
        self._checked = None
        super().cancel()

    def _check_pending(self) -> None:
        pending = self._stager.pending
        if pending is None or pending is self._checked:
            return
        for installation in pending.installations:
            engine: Any = installation.learner.engine
            specs = installation.recipe.specs
            if engine.has_recorded_kv_scales:
                wants = {k: Want(*spec) for k, spec in specs.items() if k.endswith(_IN_CHECKPOINTS)}
                engine.try_kv_scales(pending.what, self._fetch(pending, wants) if wants else {})
        self._checked = pending

    def _fetch(self, pending: Pending, wants: dict[str, Want]) -> dict[str, Any]:
        with self.client()._stage_into(
            pending.request.model,
            destination_of(Wants(wants)),
            **pending.served._asdict(),
            strict=False,
            timeout=pending.request.timeout,
            observer=True,
        ) as staged:
            return {name: view.clone() for name, view in staged._map("torch").items()}
