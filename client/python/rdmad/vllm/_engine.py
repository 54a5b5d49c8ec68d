"""The workers' side of vLLM's weight-transfer API."""

from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine

from rdmad._errors import FailedPreconditionError
from rdmad.vllm._rank import Rank


class TransferEngine(WeightTransferEngine):
    """vLLM's API has no call for staging, so `init_transfer_engine` stages if given a version."""

    init_info_cls = update_info_cls = dict

    def __new__(cls, *_: Any, **__: Any) -> "TransferEngine":
        if not hasattr(WeightTransferEngine, "start_weight_update"):
            raise FailedPreconditionError(
                "in this release, vLLM's weight-transfer API takes the model apart before rdmad "
                "could refuse a version; use --worker-extension-cls rdmad.vllm.WorkerExtension"
            )
        engine: TransferEngine = object.__new__(cls)
        return engine

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._target = self.model  # vLLM points `model` at the draft during a draft's update.

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        wait = init_info.pop("wait", True)
        if init_info.get("version") is not None:
            self.stage(init_info, wait=wait)

    def stage(self, options: dict[str, Any], *, wait: bool) -> None:
        self._rank().stage(self._aim(options), wait=wait)

    def start_weight_update(self) -> None:
        """Does nothing: the whole reload is one call, so that no request runs on half of it."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # Overridden because the base class synchronises the device, which fails on a CPU.
        self.receive_weights(update_info)

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        self._rank().install(self._aim(update_info))

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        """Only cancels staging. The replica goes on serving, and so stays a reader."""
        self._rank().updater.cancel()

    def _rank(self) -> Rank:
        return Rank.of_model(self._target, self.vllm_config)

    def _aim(self, options: dict[str, Any]) -> dict[str, Any]:
        return options if self.model is self._target else options | {"draft": True}
