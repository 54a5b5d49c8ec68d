"""Conversions to and from torch and NumPy. Neither is imported until it is used."""

import importlib
import math
import sys
from typing import Any, Literal

from rdmad._core import DType
from rdmad._errors import InvalidArgumentError

Framework = Literal["torch", "numpy"]

# From safetensors' names to torch's and NumPy's. NumPy needs ml_dtypes for the second table.
_COMMON_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
}
_ML_NAMES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_TORCH_NAMES = {**_COMMON_NAMES, **_ML_NAMES, "F4": "float4_e2m1fn_x2"}
_ML_DTYPES = {name: DType[ours] for ours, name in _ML_NAMES.items()}


def torch_tensor_type() -> Any:
    """Returns the class, or an empty tuple if torch is not imported. Either suits `isinstance`."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def torch_dtype(name: str) -> Any:
    """Converts a safetensors name. F4 is refused, because torch counts its elements in pairs."""
    if name == "F4" or name not in _TORCH_NAMES:
        raise InvalidArgumentError(f"torch has no dtype like {name}; push such tensors as uint8")
    return getattr(sys.modules["torch"], _TORCH_NAMES[name])


def read_dtype(dtype: Any) -> DType:
    """Converts a torch or NumPy dtype, or a safetensors name."""
    spelling = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").rstrip("_")
    for name, theirs in _TORCH_NAMES.items():
        if spelling == name or (spelling == theirs and name != "F4"):  # torch counts F4 in pairs.
            return DType[name]
    raise InvalidArgumentError(
        f"the dtype is {dtype!r}; give one of torch or NumPy, or a name such as 'BF16'"
    )


def same_bits(a: Any, b: Any) -> bool:
    """Compares two torch tensors of one shape and dtype. Unlike torch.equal, takes NaNs and FP8."""
    a, b = (t.detach().contiguous().view(-1).view(sys.modules["torch"].uint8) for t in (a, b))
    return bool(a.equal(b))


def is_quantisable(array: Any) -> bool:
    """Whether `fp8=` applies to the array. One with no `dtype` or `ndim` is assumed to qualify."""
    dtype = str(getattr(array, "dtype", "float32"))
    return getattr(array, "ndim", 2) >= 2 and ("float32" in dtype or "float16" in dtype)


def export_torch(name: str, tensor: Any, writing: bool) -> tuple[object, Any, tuple[int, int]]:
    """Returns a DLPack capsule, the tensor's storage, and the storage's address and size."""
    if getattr(tensor, "ds_shape", None) is not None and tensor.shape != tuple(tensor.ds_shape):
        raise InvalidArgumentError(
            f"tensor {name!r} is a placeholder of DeepSpeed ZeRO-3, with none of its values; push "
            "the engine or the module itself, which gives this rank's partitions"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        if tensor.is_meta:
            raise InvalidArgumentError(
                f"tensor {name!r} is on the meta device, so it has no memory; load it, bring it "
                "back if it is offloaded, or give it memory with to_empty()"
            )
        raise InvalidArgumentError(
            f"tensor {name!r} is on the device {tensor.device}; move it to the CPU or a CUDA GPU"
        )
    try:
        is_signed_lazily = tensor.is_neg() or tensor.is_conj()  # DLPack would drop these flags.
        if is_signed_lazily:
            tensor = tensor.resolve_neg().resolve_conj()
        storage = tensor.untyped_storage()
        allocation = storage.data_ptr(), storage.nbytes()
        # Unlike __dlpack__, this takes tensors that require gradients, and is far quicker.
        capsule = sys.modules["torch"].utils.dlpack.to_dlpack(tensor)
    except (RuntimeError, BufferError, ValueError) as error:
        raise InvalidArgumentError(
            f"tensor {name!r} is a {type(tensor).__name__} with no plain, dense memory of its own; "
            "pass the tensors inside it, or convert it"
        ) from error
    if writing and is_signed_lazily:
        raise InvalidArgumentError(
            f"tensor {name!r} is a negated or conjugated view; pull into a plain tensor"
        )
    return capsule, storage, allocation


def export_other(array: Any) -> tuple[object, DType | None]:
    """Returns the array and None or, for an ml_dtypes type, an integer view and the real type.

    NumPy cannot export the types of ml_dtypes.
    """
    dtype = getattr(array, "dtype", None)
    if getattr(dtype, "isbuiltin", 0) == 2 and (real := _ML_DTYPES.get(array.dtype.name)):
        return array.view(f"u{array.itemsize}"), real
    return array, None


def choose(framework: object) -> Framework:
    if framework == "torch" or (framework is None and sys.modules.get("torch")):
        return "torch"
    if framework in ("numpy", None):
        return "numpy"
    raise InvalidArgumentError(f"framework is {framework!r}; give 'torch' or 'numpy'")


def make_tensor(
    framework: Framework, name: str, dtype: DType, shape: list[int], memory: memoryview | None
) -> Any:
    """Returns a tensor over `memory` or, if that is None, a newly allocated tensor."""
    module, element, shape = _translate(framework, name, dtype, shape)
    if memory is None or math.prod(shape) == 0:
        return module.empty(
            shape, dtype=element, **{"device": "cpu"} if framework == "torch" else {}
        )
    return module.frombuffer(memory, dtype=element).reshape(shape)


def adopt_tensor(name: str, dtype: DType, shape: list[int], capsule: object) -> Any:
    """Returns a torch tensor on the bytes of a DLPack capsule."""
    torch, element, shape = _translate("torch", name, dtype, shape)
    flat = torch.from_dlpack(capsule)
    return (
        flat.view(element).reshape(shape) if flat.numel() else flat.new_empty(shape, dtype=element)
    )


def check_for_torch(name: str, dtype: DType, shape: list[int]) -> None:
    """Raises if torch cannot hold such a tensor."""
    _translate("torch", name, dtype, shape)


def _translate(
    framework: Framework, name: str, dtype: DType, shape: list[int]
) -> tuple[Any, Any, list[int]]:
    """Returns the framework's module, and its own dtype and shape for a tensor."""
    module = _load(framework, f"to return {framework} tensors; install it, or pass `into`")
    if framework == "torch":
        element = getattr(module, _TORCH_NAMES.get(dtype.name, ""), None)
    else:
        element = _numpy_dtype(name, dtype)
    if dtype is DType.F4:  # torch counts F4 in pairs.
        element = None if shape[-1] % 2 else element
        shape = [*shape[:-1], shape[-1] // 2]
    if element is None:
        raise InvalidArgumentError(
            f"tensor {name!r} is {dtype.name}, which {framework} cannot hold; pull the others with "
            "`into`"
        )
    return module, element, shape


def _numpy_dtype(name: str, dtype: DType) -> Any:
    if dtype.name not in _ML_NAMES:
        return _COMMON_NAMES.get(dtype.name)
    purpose = f"for NumPy to hold {name!r}, which is {dtype.name}; install it, or use torch"
    return getattr(_load("ml_dtypes", purpose), _ML_NAMES[dtype.name], None)


def _load(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InvalidArgumentError(f"{module} is needed {purpose}") from error
