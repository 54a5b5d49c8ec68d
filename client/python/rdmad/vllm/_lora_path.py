"""The path of a LoRA adapter that rdmad holds: rdmad://MODEL/VERSION, and any ?option=value."""

import re
from typing import Any
from urllib.parse import parse_qsl

from rdmad._errors import InvalidArgumentError
from rdmad._serving.request import Request, parse

_SCHEME = "rdmad://"
_FLAGS = {"true": True, "false": False}


def is_ours(path: str) -> bool:
    return path.startswith(_SCHEME)


def parse_path(path: str) -> Request:
    """Parses a path. It must name a version, since vLLM takes a path for one fixed adapter."""
    parts = re.fullmatch(rf"{_SCHEME}([^?]+)/([0-9]+)(?:\?(.*))?", path)
    if parts is None:
        raise InvalidArgumentError(f"the adapter's path is {path!r}; give {_SCHEME}MODEL/VERSION")
    options: dict[str, Any] = dict(parse_qsl(parts[3] or "", keep_blank_values=True))
    if "keep_caches" in options:
        options["keep_caches"] = _FLAGS.get(options["keep_caches"].lower(), options["keep_caches"])
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", options.get("timeout", "")):
        options["timeout"] = float(options["timeout"])
    return parse(Request, options | {"model": parts[1], "version": int(parts[2])})
