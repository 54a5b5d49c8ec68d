"""LoRA adapters, which an engine swaps whole."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rdmad._checkpoint import ADAPTER_CONFIG
from rdmad._client import Client
from rdmad._errors import AbortedError, InvalidArgumentError
from rdmad._serving.checkpoint import specs_of_version
from rdmad._serving.lesson import Specs
from rdmad._serving.ranks import agree
from rdmad._serving.request import Request, Served, name_version

_FACTOR = re.compile(r"(.*\.lora_(?:embedding_)?)[AB](\.weight)?")
# Other initialisations, such as PiSSA, subtract from the base weights or round them.
_STARTS_THAT_KEEP_THE_BASE = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}


@dataclass(frozen=True)
class Adapter:
    """An adapter as PEFT saves it. The tensors are whole, on the CPU, and the caller's to keep."""

    served: Served
    config: dict[str, Any]
    tensors: dict[str, Any]


@contextlib.contextmanager
def fetch_adapter(
    connect: Callable[[], Client], request: Request, groups: Sequence[Any] = ()
) -> Iterator[Adapter]:
    """Yields the adapter once all ranks of `groups` have it.

    If the block succeeds, this rank counts as serving the version.
    """
    with contextlib.ExitStack() as stack:
        fetched = []

        def fetch() -> Served:
            client, model, timeout = connect(), request.model, request.timeout
            contents = client.describe(
                model, version=request.version, run=request.run, timeout=timeout
            )
            served = Served(contents.run, contents.version)
            what = name_version(model, served.version)
            config = _read_config(what, contents.metadata)
            _check_pairs(what, config, specs_of_version(contents))
            staged = stack.enter_context(client.stage(model, **served._asdict(), timeout=timeout))
            tensors = {name: view.clone() for name, view in staged._map("torch").items()}
            fetched.append((staged, Adapter(served, config, tensors)))
            return served

        if len(set(agree(groups, fetch))) > 1:
            raise AbortedError("the ranks found different newest versions; try again")
        staged, adapter = fetched[0]
        yield adapter
        staged._confirm(is_ending=True)


def _read_config(what: str, metadata: dict[str, str]) -> dict[str, Any]:
    """Returns the adapter's configuration. Its rank and alpha matter, so it is never guessed."""
    fix = f'push the PEFT model with lora="adapter", or give metadata={{{ADAPTER_CONFIG!r}: text}}'
    if ADAPTER_CONFIG not in metadata:
        raise InvalidArgumentError(f"{what} has no LoRA configuration; {fix}")
    try:
        config = json.loads(metadata[ADAPTER_CONFIG].removeprefix("\ufeff"))
    except ValueError as error:
        raise InvalidArgumentError(f"{what} has a bad configuration ({error}); {fix}") from error
    if not isinstance(config, dict) or not {"r", "lora_alpha"} <= config.keys():
        raise InvalidArgumentError(f"{what} has a configuration without r and lora_alpha; {fix}")
    if not isinstance(config["r"], int) or config["r"] < 1:
        raise InvalidArgumentError(f"{what} has r={config['r']!r}, which is no rank; {fix}")
    start = config.get("init_lora_weights") or False
    if str(start).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise InvalidArgumentError(
            f"{what} was started by {start!r}, which may have changed the trainer's base weights; "
            "push the model merged, or set init_lora_weights to True if the server has the same"
        )
    return config


def _check_pairs(what: str, config: dict[str, Any], specs: Specs) -> None:
    """Checks the factors' ranks, because engines silently pad a missing or thin factor."""
    factors = filter(None, map(_FACTOR.fullmatch, specs))
    pairs = sorted({(factor.expand(r"\1A\2"), factor.expand(r"\1B\2")) for factor in factors})
    if not pairs:
        raise InvalidArgumentError(
            f'{what} has no lora_A.weight or lora_B.weight; push the PEFT model with lora="adapter"'
        )
    for a, b in pairs:
        if lacking := [name for name in (a, b) if name not in specs or len(specs[name][1]) < 2]:
            raise InvalidArgumentError(f"{what} lacks the matrix {lacking[0]!r}; push both factors")
        rank, rank_of_b = specs[a][1][-2], specs[b][1][-1]
        if rank != rank_of_b:
            raise InvalidArgumentError(
                f"{what} has {a!r} at rank {rank}, and its B at {rank_of_b}; push whole tensors"
            )
        # PEFT stacks the factors of fused experts along the rank.
        is_stacked = re.search(r"\.experts\.(base_layer\.)?lora_", a) and rank % config["r"] == 0
        if rank != config["r"] and not (is_stacked or config.get("rank_pattern")):
            raise InvalidArgumentError(
                f"{what} has {a!r} at rank {rank}, and its configuration has r={config['r']}; push "
                "whole tensors, with the configuration that they were trained under"
            )
