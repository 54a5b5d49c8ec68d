"""A double of vLLM's sleep-mode allocator.

As on a GPU, to touch a sleeping weight kills the process, and a level-2 sleep loses the weights.
"""

import ctypes
import mmap

import torch
import vllm.device_allocator
from vllm.v1.worker import gpu_worker

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_NO_ACCESS = 0


def _protect(storage, access):
    """Only the pages that lie wholly inside it, since it shares the others."""
    first = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end and _libc.mprotect(first, end - first, access) != 0:
        raise OSError(ctypes.get_errno(), "mprotect")


class HostAllocator:
    def __init__(self, worker):
        self._worker = worker
        self._asleep = []

    def install(self):
        for module in (vllm.device_allocator, gpu_worker):
            module.get_mem_allocator_instance = lambda: self
        # The worker asserts that free memory did not shrink, which other processes decide here.
        torch.accelerator.get_memory_info = torch.cuda.mem_get_info = lambda *_: (8 << 30, 8 << 30)

    def sleep(self, offload_tags=(), discardable=()):
        parameters = self._worker.model_runner.get_model().parameters()
        storages = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in parameters}
        for address, storage in storages.items():
            if "weights" not in offload_tags or address in discardable:
                storage.fill_(0)
            _protect(storage, _NO_ACCESS)
            self._asleep.append(storage)

    def wake_up(self, tags=None):
        while self._asleep and (tags is None or "weights" in tags):
            _protect(self._asleep.pop(), mmap.PROT_READ | mmap.PROT_WRITE)
