"""Moves a model from two trainer ranks on one daemon to three inference ranks on another."""

import argparse
import fnmatch
import http.client
import os
import shutil
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tools import weights
from tools.cluster import ROOT, Cluster, CommandError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINER_RANKS = 2
INFERENCE_RANKS = 3

# Tensor parallelism, as inference servers lay it out. Everything else is cut on dimension 0.
SPLITS = {"*.o_proj.weight": 1, "*.down_proj.weight": 1, "*norm.weight": None}


def download(path: Path) -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise OSError("HF_HUB_OFFLINE is set")
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    print(f"Downloading {MODEL} ...", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with (
        urllib.request.urlopen(f"{hub}/{MODEL}/resolve/main/{path.name}", timeout=60) as response,
        partial.open("wb") as file,
    ):
        shutil.copyfileobj(response, file)
        if response.length:
            raise OSError("the download was cut short")
    partial.rename(path)


def find_model(cache: Path, scratch: Path) -> tuple[Path, str]:
    """Returns a safetensors file, and what to call it."""
    path = cache / MODEL / "model.safetensors"
    try:
        if not path.exists():
            download(path)
    except (OSError, http.client.HTTPException) as error:
        print(f"Offline: cannot download {MODEL} ({error}). Using generated weights instead.")
        generated = weights.random_transformer(layers=8, hidden=512)
        return weights.save(scratch / "generated.safetensors", generated), "generated weights"
    return path, MODEL


def split_of(name: str) -> int | None:
    return next((dim for glob, dim in SPLITS.items() if fnmatch.fnmatchcase(name, glob)), 0)


def run(cache: Path, scratch: Path) -> int:
    path, label = find_model(cache, scratch)
    original = weights.load(path)
    megabytes = weights.total_bytes(original) / 1e6
    print(f"Model:    {label}, {len(original)} tensors, {megabytes:.0f} MB")

    with Cluster() as cluster:
        trainer, inference = cluster.node("trainer"), cluster.node("inference")
        print(f"Daemons:  trainer at {trainer.address}, inference at {inference.address}")
        pushes = trainer.ctl_ranks(TRAINER_RANKS, "push", "policy", path, "--version", 1)
        seconds = max(push["seconds"] for push in pushes)
        print(f"Push:     {TRAINER_RANKS} ranks, cut on dimension 0, in {seconds:.2f} s")

        splits = [
            f"--split={glob}={'none' if dim is None else dim}" for glob, dim in SPLITS.items()
        ]
        started = time.monotonic()
        pulls = inference.ctl_ranks(INFERENCE_RANKS, "pull", "policy", scratch, *splits)
        seconds = time.monotonic() - started

    columns = sum(split_of(name) == 1 for name in original)
    print(
        f"Pull:     {INFERENCE_RANKS} ranks, {columns} tensors cut on dimension 1, "
        f"in {seconds:.2f} s with the writing of files"
    )
    for route in pulls[0]["routes"]:
        print(f"Path:     {route['transport']}\nWhy:      {route['reason']}")
    transfer = max(pull["transfer_seconds"] for pull in pulls)
    print(f"Speed:    {megabytes / transfer:.0f} MB/s between the daemons, into cold memory")

    for rank, pull in enumerate(pulls):
        expected = {n: t.chunk(split_of(n), rank, INFERENCE_RANKS) for n, t in original.items()}
        if weights.load(Path(pull["file"])) != expected:
            print(f"Check:    FAILED: rank {rank} differs from the original")
            return 1
    print(f"Check:    every byte of all {INFERENCE_RANKS} ranks equals the original")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache", help="where to download to")
    cache = parser.parse_args().cache
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return run(cache, Path(scratch))
    except CommandError as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
