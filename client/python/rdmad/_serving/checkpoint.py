"""The names, dtypes and shapes that a version or a checkpoint's folder holds."""

import contextlib
import json
from pathlib import Path

from rdmad._errors import Error
from rdmad._frameworks import torch_dtype
from rdmad._serving.lesson import Specs
from rdmad._versions import Contents


def specs_of_version(contents: Contents) -> Specs:
    specs = {name: (torch_dtype(dtype), shape) for name, (dtype, shape) in contents.tensors.items()}
    return specs | {name: specs[target] for name, target in contents.aliases.items()}


def find_folder(model: str, revision: str | None) -> Path | None:
    """Finds a model on this node, by its path or its hub name. Downloads nothing."""
    from huggingface_hub import try_to_load_from_cache  # Every engine depends on it.

    if Path(model).is_dir():
        return Path(model)
    with contextlib.suppress(ValueError):  # It is not a valid hub name either.
        if isinstance(file := try_to_load_from_cache(model, "config.json", revision=revision), str):
            return Path(file).parent
    return None


def specs_of_folder(folder: Path) -> Specs | None:
    """Reads the files' headers. Returns None unless a whole safetensors checkpoint is there."""
    from safetensors import SafetensorError, safe_open  # Every engine depends on it.

    specs: Specs = {}
    index = folder / "model.safetensors.index.json"
    try:
        files = {"model.safetensors"}
        if index.exists():
            files = set(json.loads(index.read_bytes())["weight_map"].values())
        for file in sorted(files):
            with safe_open(folder / file, "pt") as tensors:
                for name in tensors.offset_keys():
                    header = tensors.get_slice(name)
                    specs[name] = torch_dtype(header.get_dtype()), tuple(header.get_shape())
    except (OSError, ValueError, KeyError, SafetensorError, Error):
        return None
    return specs
