"""Classic torch.distributed.checkpoint folders. They hold pickles, so only torch reads them."""

import contextlib
import importlib
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rdmad._errors import (
    AlreadyExistsError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)

StrPath = str | os.PathLike[str]


def read(path: StrPath, prefix: str, rank: int, world_size: int) -> dict[str, Any]:
    """Returns this rank's share of the tensors under `prefix`, with that prefix stripped."""
    dcp, torch = _import("torch.distributed.checkpoint"), _import("torch")
    folder = _folder(path)
    if not (folder / ".metadata").is_file():
        raise NotFoundError(
            f"{str(folder)!r} has no .metadata, so it is not a finished DCP checkpoint; for "
            "safetensors, use `rdmactl push`"
        )
    with _explained(DataLossError, f"cannot read the checkpoint in {str(folder)!r}"):
        listed = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        stored = {k: v for k, v in listed.items() if isinstance(v, dcp.TensorStorageMetadata)}
        names = sorted(name for name in stored if name.startswith(prefix))
        if not names:
            raise NotFoundError(
                f"no tensor in {str(folder)!r} has a name that starts with {prefix!r}; it has "
                f"{sorted(stored)[:5]}"
            )
        share = {
            name: torch.empty(stored[name].size, dtype=stored[name].properties.dtype, device="cpu")
            for name in names[rank::world_size]
        }
        if share:
            dcp.load(share, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
    return {name.removeprefix(prefix): tensor for name, tensor in share.items()}


def check_destination(path: StrPath) -> Path:
    _import("torch.distributed.checkpoint")
    folder = _folder(path).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise AlreadyExistsError(f"{str(folder)!r} exists, and is not empty; give a new folder")
    return folder


def write(folder: Path, tensors: Mapping[str, Any], prefix: str) -> None:
    """Saves a checkpoint. The folder appears complete, or not at all."""
    dcp = _import("torch.distributed.checkpoint")
    partial = folder.with_name(f".rdmad-{secrets.token_hex(8)}")
    try:
        with _explained(FailedPreconditionError, f"cannot write a checkpoint to {str(folder)!r}"):
            named = {prefix + name: tensor for name, tensor in tensors.items()}
            dcp.save(named, storage_writer=dcp.FileSystemWriter(partial), no_dist=True)
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _folder(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentError(f"path is of type {type(path).__name__}; give a folder's path")
    return Path(path)


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FailedPreconditionError(f"DCP checkpoints need torch ({error}); install it") from None


@contextlib.contextmanager
def _explained(kind: type[Error], what: str) -> Iterator[None]:
    """Converts torch's failures to `kind`. CheckpointException derives from BaseException."""
    failure = _import("torch.distributed.checkpoint").CheckpointException
    with warnings.catch_warnings():
        # No process group is used.
        warnings.filterwarnings("ignore", message="torch.distributed is")
        try:
            yield
        except Error:
            raise
        except failure as error:
            cause = next(iter(error.failures.values()))[0]
            if not isinstance(cause, Exception):
                raise cause from None
            raise kind(f"{what}: {cause}") from cause
        except Exception as error:
            raise kind(f"{what}: {error}") from error
