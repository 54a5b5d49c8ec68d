"""torch's ShardedTensor, which FSDP1's sharded state dicts hold."""

import sys
from typing import Any

from rdmad._shard import Shard


def sharded_tensor_type() -> Any:
    """Returns the class, or an empty tuple if it is not imported. Either suits `isinstance`."""
    return getattr(sys.modules.get("torch.distributed._shard.sharded_tensor"), "ShardedTensor", ())


def to_shards(sharded: Any) -> list[Shard]:
    whole = sharded.metadata()
    held = [Shard(s.tensor, whole.size, s.metadata.shard_offsets) for s in sharded.local_shards()]
    if held or not whole.size:
        return held
    # An empty box still says that the tensor exists.
    dtype = whole.tensor_properties.dtype
    nothing = sys.modules["torch"].empty([0] * len(whole.size), dtype=dtype, device="cpu")
    return [Shard(nothing, whole.size)]
