"""The little of CUDA that the sync check needs, on the first GPU that this process sees."""

import ctypes
import functools

DLPACK_CUDA = 2
DLPACK_UINT = 1
_word = ctypes.c_uint64


@functools.cache
def _library():
    library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert library.cuCtxPushCurrent_v2(context) == 0
    return library


def _call(name, *arguments):
    words = [_word(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_library(), name)(*words)
    assert result == 0, f"{name}: error {result}"


def memory_info():
    """The free bytes, and all."""
    free, total = _word(), _word()
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


def allocate(size):
    address = _word()
    _call("cuMemAlloc_v2", ctypes.byref(address), size)
    return address.value


def allocate_pinned(size):
    address = _word()
    _call("cuMemHostAlloc", ctypes.byref(address), size, 0)
    return address.value


def copy(target, source, size):
    _call("cuMemcpyAsync", target, source, size, None)
    _call("cuStreamSynchronize", None)


class _Tensor(ctypes.Structure):
    """DLManagedTensor."""

    _fields_ = (
        ("data", _word),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("unused", _word * 3),
    )


class Matrix:
    """Of 16-bit words in GPU memory, for DLPack. It must outlive its capsules."""

    _NAME = b"dltensor"
    # Made once, since a pause includes an export of every shard.
    _new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))

    def __init__(self, address, shape, row_stride):
        pair = ctypes.c_int64 * 2
        self._tensor = _Tensor(
            address, (DLPACK_CUDA, 0), 2, DLPACK_UINT, 16, 1, pair(*shape), pair(row_stride, 1)
        )

    def __dlpack__(self, **_options):
        return self._new_capsule(ctypes.addressof(self._tensor), self._NAME, None)

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0
