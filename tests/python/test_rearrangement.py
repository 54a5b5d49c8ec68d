"""Traced code moves a rank's elements to where it moves them in the whole tensor."""

import math
import random

import pytest
import torch

import rdmad
from rdmad._local import boxes_of, place_of
from rdmad._pieces import of_flat_range
from rdmad._rearrangement import Rearrangement
from rdmad._shard import Replica
from tests.python.helpers import raises


def factors(rng, count):
    shape = []
    while count > 1:
        shape.append(rng.choice([d for d in range(1, count + 1) if count % d == 0]))
        count //= shape[-1]
    return shape or [1]


def move(rng, tensor):
    dim = rng.randrange(tensor.ndim)
    size = tensor.shape[dim]
    at = rng.randrange(size)
    moves = [
        lambda: tensor.reshape(factors(rng, tensor.numel())),
        lambda: tensor.reshape(factors(rng, tensor.numel())),
        lambda: tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim)),
        lambda: tensor.transpose(dim, -1).contiguous(),
        lambda: tensor[(slice(None),) * dim + (slice(at // 2, None, rng.randint(1, 2)),)],
        lambda: torch.cat(tensor.chunk(3, dim)[::-1], dim),
        lambda: torch.cat(tensor.split([at, size - at], dim)[::-1], dim - tensor.ndim),
        lambda: torch.stack(tensor.unbind(dim), -1),
        lambda: tensor.index_select(dim, torch.tensor(rng.sample(range(size), size))),
        lambda: tensor[[-1, 0]].unsqueeze(dim).squeeze(dim).clone(),
    ]
    return rng.choice(moves)()


def cut(rng, whole):
    """Boxes that cover it once, each in memory of its own with any strides."""
    boxes = [(whole, [0] * whole.ndim)]
    for _ in range(4):
        part, offset = boxes.pop(rng.randrange(len(boxes)))
        dim = rng.randrange(whole.ndim)
        at = rng.randint(0, part.shape[dim])
        first, second = part.split([at, part.shape[dim] - at], dim)
        boxes += [(first, offset), (second, [o + at * (d == dim) for d, o in enumerate(offset)])]
    copies = [lambda t: t.clone(), lambda t: t.mT.contiguous().mT, lambda t: t]
    return [rdmad.Shard(rng.choice(copies)(part), whole.shape, at) for part, at in boxes]


def test_any_chain_of_moves_on_any_cut_gives_views_of_the_same_elements():
    for seed in range(300):
        rng = random.Random(seed)
        whole = torch.arange(4 * 6 * 10).view(4, 6, 10)

        def chain(tensors, seed=seed):
            steps, tensor = random.Random(seed), tensors["in"]
            for _ in range(4):
                tensor = move(steps, tensor)
            return {"out": tensor}

        expected = chain({"in": whole})["out"]
        found, times = torch.full_like(expected, -1), torch.zeros_like(expected)
        for shard in cut(rng, whole):
            traced = Rearrangement(chain, {"in": shard})
            assert traced.shapes == {"out": expected.shape}
            for value in traced.apply({"in": shard}).values():
                for box in boxes_of("out", value):
                    assert box.tensor.untyped_storage() is shard.tensor.untyped_storage()
                    found[place_of(box)] = box.tensor
                    times[place_of(box)] += 1
        assert torch.equal(found, expected), seed
        assert times.eq(1).all(), seed


@pytest.mark.parametrize("shape", [(7,), (5, 6), (3, 1, 4, 2), ()])
def test_a_flat_range_is_a_few_boxes(shape):
    count = math.prod(shape)
    whole = torch.arange(count).view(shape)
    for start in range(count + 1):
        for stop in range(start, count + 1):
            held = torch.arange(start, stop)
            pieces = of_flat_range(shape, range(start, stop))
            assert len(pieces) <= max(2 * len(shape) - 1, 1)
            assert sum(math.prod(piece.extent) for piece in pieces) == len(held)
            for offset, extent, _, first, strides in pieces:
                box = rdmad.Shard(held.as_strided(extent, strides, first), shape, offset)
                assert torch.equal(box.tensor, whole[place_of(box)])


def halves(tensors):
    return dict(zip("ab", tensors["w"].chunk(2), strict=True))


def test_a_trace_is_used_again_only_for_the_same_layout():
    traced = Rearrangement(halves, {"w": rdmad.Shard(torch.zeros(2, 4), (4, 4))})
    assert traced.fits({"w": rdmad.Shard(torch.ones(3, 4)[1:], (4, 4))})
    for other in (
        rdmad.Shard(torch.zeros(2, 4), (4, 4), (2, 0)),
        rdmad.Shard(torch.zeros(4, 2).T, (4, 4)),
        rdmad.Shard(torch.zeros(2, 4), (6, 4)),
        rdmad.Shard(torch.zeros(2, 4).half(), (4, 4)),
    ):
        assert not traced.fits({"w": other})


def test_a_replica_stays_one_and_results_that_a_rank_lacks_are_left_out():
    tensors = {"w": Replica(torch.zeros(2, 4), (4, 4))}
    assert {n: type(v) for n, v in Rearrangement(halves, tensors).apply(tensors).items()} == {
        "a": Replica
    }


def test_padding_is_pushed_as_zeros_and_never_written():
    tensors = {"w": torch.ones(3, 2)}
    with torch.inference_mode():
        traced = Rearrangement(
            lambda t: {"w": torch.cat([t["w"], t["w"].new_zeros(1, 2)])}, tensors
        )
    assert [box.tensor.sum() for box in traced.apply(tensors)["w"]] == [6, 0]
    assert traced.apply(tensors, writing=True)["w"].tensor.shape == (3, 2)


@pytest.mark.parametrize(
    "compute", [lambda w: w + 1, lambda w: w.half(), lambda w: w.view(torch.int32)]
)
def test_code_that_computes_is_refused(compute):
    with raises(rdmad.InvalidArgumentError, "'w'", "computed from them"):
        Rearrangement(lambda t: {"v": compute(t["w"])}, {"w": torch.ones(2)})


def test_a_tensor_with_no_memory_is_refused_before_it_is_viewed():
    freed = torch.ones(4, 4)
    traced = Rearrangement(halves, {"w": freed})
    with raises(rdmad.InvalidArgumentError, "'w'", "meta device"):
        traced.apply({"w": freed.to("meta")})
    freed.untyped_storage().resize_(0)
    with raises(rdmad.InvalidArgumentError, "'w'", "freed"):
        traced.apply({"w": freed})
