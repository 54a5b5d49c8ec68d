"""Orders: requests to load a version, sent from the tokenizer's process to the schedulers."""

import dataclasses
import json
from typing import Any

from rdmad._arguments import optional_text
from rdmad._errors import InvalidArgumentError
from rdmad._serving.request import Request, _check_flag
from rdmad.sglang import _NAME


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order(Request):
    """docs/sglang.md describes the fields."""

    install: bool = True
    wait: bool = False
    lora: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_flag("install", self.install)
        _check_flag("wait", self.wait)
        optional_text("lora", self.lora)
        if self.lora is not None and (self.draft or not self.install):
            raise InvalidArgumentError(
                "an adapter is loaded into the target, with no pause; leave draft and install out"
            )


def pack(order: Order, *, weight_version: str | None = None, lora_id: str | None = None) -> Any:
    """Wraps an order in a message that every release sends to all ranks, and awaits a reply to."""
    from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput

    return UpdateWeightsFromTensorReqInput(
        serialized_named_tensors=[json.dumps([dataclasses.asdict(order), lora_id]).encode()],
        load_format=_NAME,
        weight_version=weight_version,
    )


def is_order(message: Any) -> bool:
    is_update = type(message).__name__ == "UpdateWeightsFromTensorReqInput"
    return is_update and message.load_format == _NAME


def unpack(message: Any) -> tuple[Order, str | None]:
    """Returns the order, and the ID that its adapter is to have."""
    fields, lora_id = json.loads(message.serialized_named_tensors[0])
    return Order(**fields), lora_id
