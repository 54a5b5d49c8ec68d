"""Imported once by the process that servers are forked from, since that is most of a start."""

from . import activate

activate()

import gc  # noqa: E402

import vllm.entrypoints.cli.serve  # noqa: E402
import vllm.v1.worker.gpu_worker  # noqa: E402, F401

from . import kernels  # noqa: E402, F401

gc.freeze()
