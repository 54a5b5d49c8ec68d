"""The names, dtypes and shapes that a version or a checkpoint's folder holds."""

import json
from pathlib import Path

from rdmad._errors import Error
from rdmad._frameworks import torch_dtype
from rdmad._serving.lesson import Specs
from rdmad._versions import Contents


def specs_of_version(contents: Contents) -> Specs:
    specs = {name: (torch_dtype(dtype), shape) for name, (dtype, shape) in contents.tensors.items()}
    return specs | {name: specs[target] for name, target in contents.aliases.items()}


def specs_of_folder(folder: Path) -> Specs | None:
    """From the files' headers. None unless all of a safetensors checkpoint is there."""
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
