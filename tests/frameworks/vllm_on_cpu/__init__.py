"""A vLLM platform plug-in, for tests, that runs the official CUDA wheel where there is no GPU.

The engine, executors, GPU worker, model runners, models, loaders and reloads are vLLM's own, and
lay weights out as on a GPU. Only what needs a device is replaced:

- Triton's interpreter runs the model runner's kernels.
- Attention is computed in plain torch (kernels.py).
- Sleep takes away access to host pages, where it would unmap the GPU's (sleep.py).

Models with experts, MLA or FP8 load and reload, but do not generate.
"""

import importlib.metadata
import os
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_PATHS = [str(_HERE / "site"), str(_HERE.parents[2])]
_VARIABLES = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, though it finds no driver.
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
}
# The release that verl pins has fewer ways to update a model.
IS_OLD = importlib.metadata.version("vllm").startswith("0.24.")


def variables():
    """What a new process needs in its environment for vLLM to find this plug-in."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = dict.fromkeys(filter(None, inherited + _PATHS))
    return _VARIABLES | {"PYTHONPATH": os.pathsep.join(paths)}


def activate():
    """The same for this process, which must not have imported vLLM or Triton yet."""
    os.environ.update(variables())
    sys.path.extend(path for path in _PATHS if path not in sys.path)


def platform_name():
    return f"{__name__}.platform.HostPlatform"


def replace_kernels():
    from . import kernels

    kernels.install()
