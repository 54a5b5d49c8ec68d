"""Prints the folder to put on PYTHONPATH, so that `import torchstore` gives rdmad's module."""

from pathlib import Path

print(Path(__file__).with_name("_alias"))
