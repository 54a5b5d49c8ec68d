"""LoRA adapters, which an engine swaps whole."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rdmad._errors import AbortedError, InvalidArgumentError
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, Served, name_version
from rdmad._serving.updater import Updater

CONFIG_KEY = "adapter_config.json"


@dataclass(frozen=True)
class Adapter:
    """As PEFT saves one. The tensors are whole, on the CPU, and the caller's to keep."""

    served: Served
    config: dict[str, Any]
    tensors: dict[str, Any]


@contextlib.contextmanager
def fetch_adapter(updater: Updater, request: Request, *, alone: bool = False) -> Iterator[Adapter]:
    """Yields once every rank has the adapter. The rank is listed with it if the block succeeds.

    Args:
        alone: The other ranks are not asked, and need not make this call.
    """
    with contextlib.ExitStack() as stack:
        fetched = []

        def fetch() -> Served:
            client, model, timeout = updater.client(), request.model, request.timeout
            contents = client.describe(
                model, version=request.version, run=request.run, timeout=timeout
            )
            served = Served(contents.run, contents.version)
            config = _read_config(name_version(model, served.version), contents.metadata)
            staged = stack.enter_context(client.stage(model, **served._asdict(), timeout=timeout))
            tensors = {name: view.clone() for name, view in staged._map("torch").items()}
            fetched.append((staged, Adapter(served, config, tensors)))
            return served

        if len(set(agree(() if alone else updater.engine.groups, fetch))) > 1:
            raise AbortedError("the ranks found different newest versions; try again")
        staged, adapter = fetched[0]
        yield adapter
        staged._confirm(is_ending=True)


def _read_config(what: str, metadata: dict[str, str]) -> dict[str, Any]:
    """Its rank and alpha decide what the tensors mean, so it is never guessed."""
    fix = f"push it with metadata={{{CONFIG_KEY!r}: the text of that file}}"
    if CONFIG_KEY not in metadata:
        raise InvalidArgumentError(f"{what} has no LoRA configuration; {fix}")
    try:
        config = json.loads(metadata[CONFIG_KEY].removeprefix("\ufeff"))
    except ValueError as error:
        raise InvalidArgumentError(f"{what} has a bad configuration ({error}); {fix}") from error
    if not isinstance(config, dict) or not {"r", "lora_alpha"} <= config.keys():
        raise InvalidArgumentError(f"{what} has a configuration without r and lora_alpha; {fix}")
    return config
