"""Arrays in the memory of whichever libcuda is loaded, exported by DLPack as a framework's are."""

import contextlib
import ctypes
import functools
import itertools

import numpy as np

GRANULE = 2**21
DLPACK_CUDA = 2
_size = ctypes.c_uint64


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    assert library.cuInit(0) == 0
    return library


@functools.cache
def _context(device):
    context = ctypes.c_void_p()
    assert _library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    return context


@contextlib.contextmanager
def _on(device):
    """Gives a function that makes a driver call, and checks it."""

    def call(name, *arguments):
        assert getattr(_library(), name)(*arguments) == 0, name

    call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield call
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def download(address, array):
    """Fills a new array from the first GPU, and returns it."""
    with _on(0) as call:
        if array.size:
            call("cuMemcpyAsync", *map(_size, (array.ctypes.data, address, array.nbytes)), None)
    return array


def new_stream():
    stream = ctypes.c_void_p()
    with _on(0) as call:
        call("cuStreamCreate", ctypes.byref(stream), 1)
    return stream


def queue_copy(target, source, size_bytes, stream):
    """Into a `Memory` on the first GPU. The double runs it only when that stream is waited for."""
    cuts = [0, *range(-target % GRANULE or GRANULE, size_bytes, GRANULE), size_bytes]
    with _on(0) as call:
        for start, end in itertools.pairwise(cuts):
            call(
                "cuMemcpyAsync", *map(_size, (target + start, source + start, end - start)), stream
            )


class Memory:
    """As torch's expandable segments and vLLM's sleep mode make it: many mappings in one range."""

    def __init__(self, size, device):
        self.device, self.size = device, -(-size // GRANULE) * GRANULE
        start = _size()
        with _on(device) as call:
            call("cuMemAddressReserve", ctypes.byref(start), *map(_size, (self.size, 0, 0, 0)))
        self.start = start.value
        self.wake()

    def _granules(self):
        return map(_size, range(self.start, self.start + self.size, GRANULE))

    def wake(self):
        """Puts new pages behind the same addresses."""
        properties = (ctypes.c_int * 8)(1, 0, 1, self.device)  # Pinned, and on that device.
        access = (ctypes.c_int * 3)(1, self.device, 3)  # It may read and write.
        handle, size, zero = _size(), _size(GRANULE), _size(0)
        with _on(self.device) as call:
            for address in self._granules():
                call("cuMemCreate", ctypes.byref(handle), size, properties, zero)
                call("cuMemMap", address, size, zero, handle, zero)
                call("cuMemSetAccess", address, size, access, _size(1))
                call("cuMemRelease", handle)

    def sleep(self):
        with _on(self.device) as call:
            for address in self._granules():
                call("cuMemUnmap", address, _size(GRANULE))

    def _copy(self, image, *, to_device):
        with _on(self.device) as call:
            for address in self._granules():
                on_host = _size(image.ctypes.data + address.value - self.start)
                sides = (address, on_host) if to_device else (on_host, address)
                call("cuMemcpyAsync", *sides, _size(GRANULE), None)
            call("cuStreamSynchronize", None)

    def read(self):
        image = np.empty(self.size, np.uint8)
        self._copy(image, to_device=False)
        return image

    def write(self, image):
        self._copy(image, to_device=True)


class DeviceArray:
    """`arrange` turns flat bytes into the view that this is, on the device or on a copy of it."""

    def __init__(self, memory, arrange):
        self.memory, self._arrange = memory, arrange

    def get(self):
        return self._arrange(self.memory.read())

    def set(self, values):
        image = self.memory.read()
        self._arrange(image)[...] = values
        self.memory.write(image)

    def __dlpack__(self, **_options):
        untouchable = (ctypes.c_uint8 * self.memory.size).from_address(self.memory.start)
        capsule = self._arrange(np.frombuffer(untouchable, np.uint8)).__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        device = (ctypes.c_int * 2).from_address(pointer_of(capsule, b"dltensor") + 8)
        device[:] = self.__dlpack_device__()
        return capsule

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.memory.device
