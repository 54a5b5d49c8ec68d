"""Weight sync for RL loops, through this node's rdmad daemon.

    with rdmad.connect() as client:
        client.push("policy", trainer, version=step)  # A torch module, or a dict of tensors.
        client.pull("policy", into=server, version=step)

docs/python.md is the guide.
"""

from rdmad import _core
from rdmad import megatron as megatron
from rdmad._client import Client, connect
from rdmad._daemon import Daemon, start
from rdmad._errors import (
    AbortedError,
    AlreadyExistsError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    FallbackWarning,
    InvalidArgumentError,
    NextRunWarning,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    UsageWarning,
)
from rdmad._fused import split_experts, split_gate_up, split_qkv
from rdmad._launch import ray_lookup as _ray_lookup
from rdmad._launch.job import start_job
from rdmad._pin import Pin
from rdmad._push import PushHandle
from rdmad._report import PullReport, Route, Tensors
from rdmad._shard import Shard
from rdmad._staged import Staged
from rdmad._subscription import Subscription
from rdmad._versions import Contents, Reader, VersionInfo
from rdmad._wants import Want, Wants

__version__ = _core.RELEASE

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "Client",
    "Contents",
    "Daemon",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "FallbackWarning",
    "InvalidArgumentError",
    "NextRunWarning",
    "NotFoundError",
    "Pin",
    "PullReport",
    "PushHandle",
    "Reader",
    "ResourceExhaustedError",
    "Route",
    "Shard",
    "Staged",
    "Subscription",
    "Tensors",
    "UnavailableError",
    "UsageWarning",
    "VersionInfo",
    "Want",
    "Wants",
    "connect",
    "split_experts",
    "split_gate_up",
    "split_qkv",
    "start",
    "start_job",
]

# Tracebacks and pickles then name these as users do.
for _name in __all__:
    globals()[_name].__module__ = __name__

_ray_lookup.name_job_for_children()
