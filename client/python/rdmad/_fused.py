"""Splits an engine's fused and stacked tensors into the tensors that a checkpoint names.

Each function takes one rank's share of a tensor in a tensor-parallel group of `size` ranks, or a
DTensor of the whole. It returns views of that tensor, as entries for `push` or `into`.
"""

from collections.abc import Sequence
from typing import Any

from rdmad import _dtensor
from rdmad._arguments import whole_number
from rdmad._errors import InvalidArgumentError
from rdmad._shard import Shard

# A value is a list only where a rank holds several boxes of a DTensor.
Entries = dict[str, Shard | list[Shard]]

# Attributes that Megatron's and Transformer Engine's linear layers give their parameters.
_MEGATRON_MARKS = ("allreduce", "partition_stride")


def split_qkv(
    fused: Any, names: Sequence[str], *, heads: int, kv_heads: int, rank: int = 0, size: int = 1
) -> Entries:
    """Splits a fused weight or bias whose rows are this rank's Q heads, then its K, then its V.

    Megatron interleaves Q, K and V by KV group, so use `rdmad.megatron.shards` there. This function
    refuses Megatron's parameters, but cannot recognise their `.data` or their `state_dict()`
    entries.

    Args:
        fused: This rank's share of the tensor, or a DTensor of the whole.
        names: The names of the Q, K and V tensors.
        heads, kv_heads: The head counts of the whole model. With fewer KV heads than ranks,
            neighbouring ranks hold the same KV head.
        rank, size: This rank's place in its tensor-parallel group.

    Returns:
        Views of `fused` by name, for `push` or `into`.
    """
    q, k, v = _check_names(names, 3)
    _check_rank(rank, size)
    _refuse_megatron(q, fused)
    heads = whole_number("heads", heads, least=1)
    kv_heads = whole_number("kv_heads", kv_heads, least=1)
    if heads % size or (kv_heads % size and size % kv_heads):
        raise InvalidArgumentError(
            f"{q!r}: {heads} heads and {kv_heads} KV heads cannot be shared evenly by {size} "
            "ranks; say where each lies with rdmad.Shard"
        )
    shards = _shards_of(q, fused)
    held_q, held_kv = heads // size, max(kv_heads // size, 1)
    head = _rows_each(q, fused.shape, held_q + 2 * held_kv, "heads")
    first_kv = rank * kv_heads // size
    return {
        name: _place(_rows(shards, start * head, held * head), 0, total * head, first * head)
        for name, start, held, total, first in (
            (q, 0, held_q, heads, rank * held_q),
            (k, held_q, held_kv, kv_heads, first_kv),
            (v, held_q + held_kv, held_kv, kv_heads, first_kv),
        )
    }


def split_gate_up(fused: Any, names: Sequence[str], *, rank: int = 0, size: int = 1) -> Entries:
    """Splits a fused weight or bias whose rows are this rank's share of gate, then of up.

    `names` are the names of the gate and up tensors. The other arguments and the result are as for
    `split_qkv`.
    """
    gate, up = _check_names(names, 2)
    _check_rank(rank, size)
    return _split_evenly(_shards_of(gate, fused), fused.shape, [gate, up], 0, rank, size)


def split_experts(
    stacked: Any,
    names: str | Sequence[str],
    *,
    first: int = 0,
    dim: int = 0,
    rank: int = 0,
    size: int = 1,
) -> Entries:
    """Splits a tensor whose first dimension counts experts into one entry for each expert.

    Args:
        stacked: This rank's share of the tensor, or a DTensor of the whole.
        names: A name with `{}` in place of the expert's number. Give two names if each expert's
            rows are gate and then up.
        first: The number of this rank's first expert, under expert parallelism.
        dim: The dimension of each expert's own tensor that tensor parallelism cuts.
        rank, size: This rank's place in its tensor-parallel group.

    Returns:
        Views of `stacked` by name, for `push` or `into`.
    """
    templates = [names] if isinstance(names, str) else list(_check_names(names, 2))
    if any("{}" not in template for template in templates):
        raise InvalidArgumentError(f"names is {names!r}; put {{}} where the expert's number goes")
    _check_rank(rank, size)
    first = whole_number("first", first)
    shards = _shards_of(templates[0], stacked)
    if whole_number("dim", dim) >= len(stacked.shape) - 1:
        raise InvalidArgumentError(
            f"{templates[0]!r}: each expert of a tensor of shape {tuple(stacked.shape)} has no "
            f"dimension {dim}; give the stacked tensor, and count from the expert's own first"
        )
    experts: dict[int, list[Shard]] = {}
    for shard in shards:
        for index in range(shard.tensor.shape[0]):
            expert = type(shard)(shard.tensor[index], shard.global_shape[1:], shard.offset[1:])
            experts.setdefault(first + shard.offset[0] + index, []).append(expert)
    entries: Entries = {}
    for number, held in experts.items():
        named = [template.replace("{}", str(number)) for template in templates]
        entries |= _split_evenly(held, stacked.shape[1:], named, dim, rank, size)
    return entries


def _check_names(names: Sequence[str], count: int) -> Sequence[str]:
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not is_list or not len(names) == len(set(names)) == count:
        raise InvalidArgumentError(f"names is {names!r}; give {count} different names")
    return names


def _check_rank(rank: int, size: int) -> None:
    if whole_number("rank", rank) >= whole_number("size", size, least=1):
        raise InvalidArgumentError(f"rank is {rank}; with size {size}, give 0 to {size - 1}")


def _refuse_megatron(name: str, fused: Any) -> None:
    """Recognises Megatron's parameters by their attributes, and views of them by `_base`."""
    tensors = (fused, getattr(fused, "_base", None))
    if any(hasattr(tensor, mark) for tensor in tensors for mark in _MEGATRON_MARKS):
        raise InvalidArgumentError(
            f"{name!r}: the tensor is Megatron's, which has each KV group's Q, K and V in turn, so "
            "this split would scramble it; push rdmad.megatron.shards(model, hf_config). If it "
            "does have all of Q first, give its .detach()"
        )


def _shards_of(name: str, tensor: Any) -> list[Shard]:
    if isinstance(tensor, _dtensor.dtensor_type()):
        return _dtensor.to_shards(name, tensor)
    if not getattr(tensor, "shape", ()):
        raise InvalidArgumentError(f"{name!r}: what was given has no rows; give the fused tensor")
    return [Shard(tensor, tensor.shape)]


def _rows_each(name: str, shape: Sequence[int], count: int, what: str) -> int:
    if shape[0] % count:
        raise InvalidArgumentError(
            f"{name!r}: {shape[0]} rows do not make {count} equal {what}; check the counts and the "
            "size. Scales whose blocks span heads cannot be split so"
        )
    return shape[0] // count


def _split_evenly(
    shards: list[Shard], shape: Sequence[int], names: list[str], dim: int, rank: int, size: int
) -> Entries:
    """Cuts the rows into one equal part for each name, placed as a rank's share along `dim`."""
    rows = _rows_each(names[0], shape, len(names), "parts")
    share = shape[dim] if dim else rows
    return {
        name: _place(_rows(shards, i * rows, rows), dim, share * size, share * rank)
        for i, name in enumerate(names)
    }


def _rows(shards: list[Shard], start: int, count: int) -> list[Shard]:
    """Returns the shards' parts in rows [start, start + count), as a tensor of only those rows."""
    parts = []
    for shard in shards:
        first, *rest = shard.offset
        view = shard.tensor[max(start - first, 0) : max(start + count - first, 0)]
        offset = min(max(first - start, 0), count)
        parts.append(type(shard)(view, (count, *shard.global_shape[1:]), (offset, *rest)))
    return parts


def _place(shards: list[Shard], dim: int, total: int, start: int) -> Shard | list[Shard]:
    """Returns the shards shifted by `start` along `dim`, in a tensor `total` long in `dim`."""
    placed = [
        type(shard)(
            shard.tensor,
            [total if d == dim else size for d, size in enumerate(shard.global_shape)],
            [offset + start if d == dim else offset for d, offset in enumerate(shard.offset)],
        )
        for shard in shards
    ]
    return placed[0] if len(placed) == 1 else placed
