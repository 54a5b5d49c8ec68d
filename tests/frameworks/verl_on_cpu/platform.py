"""The CPU as one of verl's platforms. verl imports this in each of its processes."""

import sys
import types

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


class _Device(str):
    """verl gives its device's index to `to`, and also writes it after a colon."""

    def __format__(self, _):
        return "0"


def _nothing(*_, **__):
    return 0


_CALLS = ("empty_cache", "ipc_collect", "manual_seed", "set_device", "synchronize")
_GAUGES = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")
_MODULE = types.SimpleNamespace(
    **dict.fromkeys((*_CALLS, *_GAUGES, "device_count", "is_available"), _nothing),
    get_device_name=lambda *_: "CPU",
    mem_get_info=lambda *_: (0, 0),
)


@PlatformRegistry.register(platform="host")
class HostPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = _MODULE
    set_allocator_settings = set_device = synchronize = is_ipc_supported = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return _Device("cpu")

    def visible_devices_envvar(self):
        return "VERL_HOST_DEVICES"

    def rollout_env_vars(self):
        return {"CUDA_VISIBLE_DEVICES": ""}


def _join_over_gloo(backend, join=torch.distributed.init_process_group, **options):
    """verl names a backend for the CPU and one for its device, which here are the same."""
    return join("gloo", **options)


def prepare_actor():
    torch.distributed.init_process_group = _join_over_gloo
    sys.modules["trl"] = None  # verl would look in it for a class that only older releases have.
    _init_utils._check_module_states_for_sync_module_states = _nothing  # gloo can broadcast too.
