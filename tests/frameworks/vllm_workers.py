"""Starts one of vLLM's workers in this process, as its executors do, but with no engine."""

import functools
import gc
import multiprocessing
import os

import torch.distributed as dist

from tests.frameworks import vllm_on_cpu

ENGINE_ARGUMENTS = {
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
}


@functools.cache
def _import_vllm():
    vllm_on_cpu.activate()
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    gc.freeze()  # Each start collects garbage five times, which would walk all that was imported.


def start_worker(folder, reload_mode="auto", **engine_arguments):
    """Returns the worker, with its model loaded. It takes over the groups of the last one.

    Under torch.distributed, every rank calls this, with parallel sizes that use them all.
    """
    _import_vllm()
    os.environ["VLLM_RELOAD_MODE"] = reload_mode
    from vllm.distributed import destroy_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.models import utils
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    destroy_model_parallel()
    rotary_embedding._ROPE_DICT.clear()  # Or else the models would share these modules.
    utils._model_to_pp_missing_layer_names.clear()  # By id(), which recurs.
    arguments = ENGINE_ARGUMENTS | {"distributed_executor_backend": "mp"} | engine_arguments
    rank = dist.get_rank()
    options = {
        "vllm_config": EngineArgs(model=str(folder), **arguments).create_engine_config(),
        "rank": rank,
        "local_rank": rank,
        "is_driver_worker": rank == 0,
        "distributed_init_method": "env://",  # Unused, since the ranks have met.
        "shared_worker_lock": multiprocessing.Lock(),
    }
    wrapper = WorkerWrapperBase(rpc_rank=rank)
    wrapper.init_worker([options] * dist.get_world_size())
    wrapper.init_device()
    wrapper.load_model()
    return wrapper.worker
