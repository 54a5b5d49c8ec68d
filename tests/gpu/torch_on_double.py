"""Lets torch code handle the double's GPU memory, which torch's own CUDA cannot.

Such a tensor is a CPU tensor whose address is the device's. An operation on one runs on a copy in
pinned memory, and a host operand of it is first sent to the device, as torch would send it.
"""

import ctypes
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rdmad import _frameworks
from rdmad._serving.stand_in import StandIn, map_tensors, tensors_in
from tests.gpu.bundle import libcuda

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_on_device = set()  # The addresses of storages.


def _at(address, size_bytes):
    return torch.frombuffer((ctypes.c_uint8 * size_bytes).from_address(address), dtype=torch.uint8)


def _device_tensor(address, dtype, shape):
    _on_device.add(address)
    return _at(address, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def is_on_device(tensor):
    is_plain = not isinstance(tensor, StandIn) and not tensor.is_meta
    return is_plain and tensor.untyped_storage().data_ptr() in _on_device


def empty(shape, dtype):
    return _device_tensor(libcuda.allocate(math.prod(shape) * dtype.itemsize), dtype, shape)


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tensors_in(args, kwargs)
        if any(isinstance(tensor, StandIn) for tensor in given):
            with self:
                return StandIn.__torch_dispatch__(func, types, args, kwargs)
        if func.is_view or not any(map(is_on_device, given)):
            return func(*args, **kwargs)
        mirrors = {}

        def mirror(tensor):
            storage = tensor.untyped_storage()
            address, size = storage.data_ptr(), storage.nbytes()
            if not is_on_device(tensor):
                libcuda.copy(libcuda.allocate(size), address, size)
                return tensor
            if address not in mirrors:
                mirrors[address] = _at(libcuda.allocate_pinned(size), size)
                libcuda.copy(mirrors[address].data_ptr(), address, size)
            flat = mirrors[address].view(tensor.dtype)
            return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        result = func(*map_tensors(mirror, args), **map_tensors(mirror, kwargs))
        if func._schema.is_mutable:
            address = args[0].untyped_storage().data_ptr()
            libcuda.copy(address, mirrors[address].data_ptr(), len(mirrors[address]))
            return args[0]
        made = empty(result.shape, result.dtype)
        pinned = _at(libcuda.allocate_pinned(made.nbytes), made.nbytes)
        pinned.view(made.dtype).view(made.shape).copy_(result)
        libcuda.copy(made.data_ptr(), pinned.data_ptr(), made.nbytes)
        return made


def download(tensor):
    """Of a dense tensor."""
    pinned = _at(libcuda.allocate_pinned(tensor.nbytes), tensor.nbytes)
    libcuda.copy(pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return pinned.view(tensor.dtype).view(tensor.shape)


def install():
    """Has rdmad, in this process, take such tensors for CUDA's, and give them."""
    export, make = _frameworks.export_torch, StandIn.__new__

    def export_as_cuda(name, tensor, writing):
        capsule, *rest = export(name, tensor, writing)
        if is_on_device(tensor):
            (ctypes.c_int * 2).from_address(_pointer_of(capsule, b"dltensor") + 8)[:] = (2, 0)
        return capsule, *rest

    def adopt(_name, dtype, shape, capsule):
        address = ctypes.c_uint64.from_address(_pointer_of(capsule, b"dltensor")).value
        tensor = _device_tensor(address, _frameworks.torch_dtype(dtype.name), shape)
        tensor.untyped_storage().capsule = capsule
        return tensor

    _frameworks.export_torch, _frameworks.adopt_tensor = export_as_cuda, adopt
    torch.Tensor.cpu = lambda tensor: download(tensor) if is_on_device(tensor) else tensor
    StandIn.__new__ = lambda cls, inner, handler, _, *rest: make(cls, inner, handler, "cpu", *rest)
