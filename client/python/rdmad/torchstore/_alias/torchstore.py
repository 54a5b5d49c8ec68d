"""With this folder on PYTHONPATH, `import torchstore` gives rdmad's module."""

import sys

import rdmad.torchstore

sys.modules[__name__] = rdmad.torchstore
