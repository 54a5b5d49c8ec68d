"""A plug-in for SGLang, which SGLang discovers automatically. docs/sglang.md is the guide."""

import json
from collections.abc import Iterable
from typing import Any

from rdmad._errors import FailedPreconditionError, InvalidArgumentError

__all__ = ["LOAD_FORMAT", "load_weights", "request"]

LOAD_FORMAT = "rdmad.sglang.load_weights"

# The name of the load format, of the handler of /plugin_weight_update, and of the plug-in.
_NAME = "rdmad"
_TENSOR = "rdmad.request"


def request(model: str, version: int | None = None, **options: Any) -> list[tuple[str, Any]]:
    """Returns the `named_tensors` that make update_weights_from_tensor load a version from rdmad.

    The result is one small tensor that encodes the request. Send it with `load_format=LOAD_FORMAT`.

    Args:
        options: As in the payload of /plugin_weight_update, such as `install`, `run` and `strict`.
    """
    import torch

    from rdmad._serving.request import parse
    from rdmad.sglang._orders import Order

    fields = {"model": model, "version": version, **options}
    parse(Order, fields)
    return [(_TENSOR, torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8))]


def load_weights(model: Any, named_tensors: Iterable[tuple[str, Any]]) -> None:
    """A marker: name it in --custom-weight-loader to turn the plug-in on.

    The plug-in intercepts its calls, so it runs only if SGLang has not loaded the plug-in.
    """
    del model, named_tensors
    raise FailedPreconditionError(
        f"SGLang has not loaded rdmad's plug-in; if SGLANG_PLUGINS is set, add {_NAME} to it"
    )


def _read_request(named_tensors: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    given = dict(named_tensors)
    if list(given) != [_TENSOR]:
        raise InvalidArgumentError(f"with {LOAD_FORMAT}, send only rdmad.sglang.request(...)")
    return dict(json.loads(bytes(given[_TENSOR].tolist())))


def _is_enabled(server_args: Any) -> bool:
    """Whether this server asked for rdmad. On any other server, the plug-in does nothing."""
    loaders = server_args.custom_weight_loader or ()
    return bool(server_args.load_format == _NAME or LOAD_FORMAT in loaders)
