"""Safetensors files in plain Python, to check rdmactl against code that shares nothing with it."""

import json
import math
import random
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

DTYPE_BITS = {
    "F4": 4,
    **dict.fromkeys(["F6_E2M3", "F6_E3M2"], 6),
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E8M0"], 8),
    **dict.fromkeys(["F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
}


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape}, starting {self.data[:8].hex()})"

    def chunk(self, dim: int | None, rank: int, count: int) -> "Tensor":
        """Returns a rank's share as torch.chunk cuts it, or an empty one if that has none."""
        if dim is None or not self.shape:
            return self
        size = self.shape[dim]
        share = -(-size // count)
        start, stop = min(rank * share, size), min((rank + 1) * share, size)
        bits = math.prod(self.shape[dim + 1 :]) * DTYPE_BITS[self.dtype]
        data = b"".join(
            self.data[(row * size + start) * bits // 8 : (row * size + stop) * bits // 8]
            for row in range(math.prod(self.shape[:dim]))
        )
        return Tensor(self.dtype, (*self.shape[:dim], stop - start, *self.shape[dim + 1 :]), data)


def random_tensor(dtype: str, shape: tuple[int, ...], seed: object) -> Tensor:
    size = math.prod(shape) * DTYPE_BITS[dtype] // 8
    return Tensor(dtype, shape, random.Random(str(seed)).randbytes(size))


def random_transformer(layers: int, hidden: int, seed: int = 0) -> dict[str, Tensor]:
    """Returns random bytes under the names and proportions of a Llama model."""
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (4 * hidden + 1, hidden)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        shapes[f"{prefix}.input_layernorm.weight"] = (hidden,)
        shapes[f"{prefix}.self_attn.q_proj.weight"] = (hidden, hidden)
        shapes[f"{prefix}.self_attn.o_proj.weight"] = (hidden, hidden)
        shapes[f"{prefix}.mlp.up_proj.weight"] = (4 * hidden, hidden)
        shapes[f"{prefix}.mlp.down_proj.weight"] = (hidden, 4 * hidden)
    return {name: random_tensor("BF16", shape, (seed, name)) for name, shape in shapes.items()}


def total_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(len(tensor.data) for tensor in tensors.values())


def frame(header: object, data: bytes) -> bytes:
    """Returns a file with this header, whether or not it is true."""
    text = json.dumps(header, ensure_ascii=False).encode()
    return struct.pack("<Q", len(text)) + text + data


def save(path: Path, tensors: Mapping[str, Tensor]) -> Path:
    header = {}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end + len(tensor.data)]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        end = offsets[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(frame(header, b"".join(tensor.data for tensor in tensors.values())))
    return path


def load(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            file.seek(8 + length + start)
            tensors[name] = Tensor(entry["dtype"], tuple(entry["shape"]), file.read(stop - start))
    return tensors
