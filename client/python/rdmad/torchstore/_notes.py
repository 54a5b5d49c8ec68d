"""What a put stores besides its tensors: how they nest, and the values that are not tensors."""

import base64
import dataclasses
import pickle
from collections.abc import Mapping
from typing import Any

import torch

# Keys of a version's metadata.
OBJECT = "object"
STATE_DICT = "state_dict"
EMPTY = "empty"


def encode(value: Any) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def decode(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


@dataclasses.dataclass
class Notes:
    """Each field is keyed by the names of a flattened state dict.

    Attributes:
        paths: Where each entry lies in the nested dict.
        others: The entries that are not tensors.
        empty: The dtypes of empty tensors. Those are pushed as uint8, or the daemon would take them
            for ZeRO-3's placeholders.
    """

    paths: dict[str, tuple[Any, ...]]
    others: dict[str, Any]
    empty: dict[str, torch.dtype]

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Notes":
        paths, others = decode(metadata[STATE_DICT]) if STATE_DICT in metadata else ({}, {})
        return cls(paths, others, decode(metadata[EMPTY]) if EMPTY in metadata else {})

    def to_metadata(self) -> dict[str, str]:
        return {STATE_DICT: encode((self.paths, self.others)), EMPTY: encode(self.empty)}

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "Notes":
        return cls(*pickle.loads(bytes(tensor.tolist())))

    def to_tensor(self) -> torch.Tensor:
        data = pickle.dumps((self.paths, self.others, self.empty))
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def are_implied(self) -> bool:
        """Whether the tensors' names alone give these notes, as for a module's state dict."""
        is_flat = all(path == (name,) for name, path in self.paths.items())
        return is_flat and not self.others and not self.empty

    def add(self, later: "Notes") -> None:
        """Merges `later` in. Where both have an entry, the existing entry wins."""
        self.paths |= later.paths | self.paths
        self.others = later.others | self.others
        self.empty = later.empty | self.empty
