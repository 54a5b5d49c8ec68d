"""The workers' side of vLLM's weight-transfer API."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine

from rdmad._serving.updater import Request
from rdmad.vllm._rank import Rank


@dataclass(frozen=True, kw_only=True)
class _InitInfo(Request):
    wait: bool = True


class TransferEngine(WeightTransferEngine):
    """The API has no call for staging, so `init` does that if it is given a version."""

    init_info_cls = _InitInfo
    update_info_cls = Request
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rank = Rank(self.model, self.vllm_config, self.device)

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        fields = dict(vars(init_info))
        wait = fields.pop("wait")
        if init_info.version is not None:
            self._rank.stage(Request(**fields), wait=wait)

    def start_weight_update(self) -> None:
        """The whole reload is in one call, so that no request can run on half of it."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class would then synchronise the device, which fails on a CPU.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Request) -> None:
        self._rank.install(update_info)

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._rank.close()
