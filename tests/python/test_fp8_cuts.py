"""Shards that share FP8 scales. Threads stand for ranks, with no torch.distributed."""

import asyncio
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rdmad
from tests.python.fp8_reference import all_quantised, quantised, rows, weight
from tests.python.helpers import commit, raises, same, stored_bytes


def stream(tensors):
    """Spoils each tensor once it has been taken, as freeing it would."""
    for name, shards in tensors.items():
        copies = [type(s)(s.tensor.clone(), s.global_shape, s.offset) for s in shards]
        yield name, copies
        for copy in copies:
            copy.tensor.fill_(torch.nan)


forms = pytest.mark.parametrize("form", [dict, stream])


def start_ranks(clients, parts, version=1, **options):
    """Returns a finished future for each rank. They take turns among the clients."""

    def push(rank):
        place = {"version": version, "rank": rank, "world_size": len(parts), "timeout": 30}
        commit(clients[rank % len(clients)], parts[rank], **{"fp8": "block"} | place | options)

    with ThreadPoolExecutor(len(parts)) as threads:
        return [threads.submit(push, rank) for rank in range(len(parts))]


def commit_together(*arguments, **options):
    for rank in start_ranks(*arguments, **options):
        rank.result()


def box_of(whole, offset, extent):
    index = tuple(slice(start, start + size) for start, size in zip(offset, extent, strict=True))
    return rdmad.Shard(whole[index], whole.shape, offset)


def cut_anywhere(dice, offset, extent, depth):
    d = dice.randrange(len(extent))
    if depth == 0 or extent[d] == 1:
        return [(offset, extent)]
    unit = dice.choice([unit for unit in (1, 1, 64, 128) if unit < extent[d]])
    at = dice.randrange(unit, extent[d], unit)

    def side(start, size):
        moved = (*offset[:d], offset[d] + start, *offset[d + 1 :])
        return cut_anywhere(dice, moved, (*extent[:d], size, *extent[d + 1 :]), depth - 1)

    return side(0, at) + side(at, extent[d] - at)


def cut_flat(shape, start, end):
    """The boxes of a range of a flattened tensor."""
    if len(shape) == 1:
        return [((start,), (end - start,))] if start < end else []
    inner, boxes = math.prod(shape[1:]), []
    while start < end:
        index, within = divmod(start, inner)
        if within == 0 and (count := (end - start) // inner):
            boxes.append(((index, *[0] * len(shape[1:])), (count, *shape[1:])))
            start += count * inner
            continue
        stop = min(inner, within + end - start)
        boxes += [((index, *o), (1, *e)) for o, e in cut_flat(shape[1:], within, stop)]
        start += stop - within
    return boxes


def deal_at_random(dice, whole, world_size):
    """Returns each rank's shards. Some have none, some several, and some replicas."""
    shape, held = tuple(whole.shape), [[] for _ in range(world_size)]
    if dice.random() < 0.3:
        ends = [0, *sorted(dice.choices(range(whole.numel()), k=world_size - 1)), whole.numel()]
        held = [cut_flat(shape, ends[rank], ends[rank + 1]) for rank in range(world_size)]
    else:
        for box in cut_anywhere(dice, (0,) * len(shape), shape, dice.randrange(5)):
            for rank in set(dice.choices(range(world_size), k=dice.choice([1, 1, 2]))):
                held[rank].append(box)
    return [[box_of(whole, *box) for box in boxes] for boxes in held]


def random_weight(dice):
    leading = dice.choice([(), (), (3,), (2, 2)])
    sides = [dice.choice([1, 64, 128, 256, dice.randrange(1, 400)]) for _ in range(2)]
    dtype = dice.choice([torch.float32, torch.bfloat16, torch.float16])
    made = weight(*leading, *sides, seed=dice.randrange(1 << 30)).to(dtype)
    return made.mT if dice.random() < 0.3 else made


def test_any_cut_gives_what_one_rank_would(clients):
    """Each seed is a new run, so threads of one client also race to begin its life."""
    for seed in range(40):
        dice = random.Random(seed)
        world_size = dice.choice([1, 2, 3, 5, 19])
        tensors = {f"w{i}": random_weight(dice) for i in range(5)}
        kinds = {name: dice.choice(["block"] * 4 + ["tensor"]) for name in tensors}
        dealt = {name: deal_at_random(dice, tensors[name], world_size) for name in tensors}
        shapes = [dice.choice([dict, stream]) for _ in range(world_size)]
        for version in (2 * seed + 1, 2 * seed + 2):  # A stream that repeats takes another path.
            parts = [
                form({name: dealt[name][rank] for name in dealt if dealt[name][rank]})
                for rank, form in enumerate(shapes)
            ]
            commit_together(clients, parts, version, fp8=kinds, run=f"seed-{seed}")
            expected = {}
            for name, whole in tensors.items():
                expected |= quantised(name, whole, kinds[name])
                whole.copy_(whole.flip(-1, -2) / 3)
            assert same(clients[0].pull("m", version=version), expected), seed


@forms
def test_interleaved_heads_of_one_rank_share_blocks(client, form):
    fused = weight(4, 6 * 64, 200)  # In each group, four heads of Q, one of K and one of V.
    heads = {"q": fused[:, :256], "k": fused[:, 256:320], "v": fused[:, 320:]}

    def groups(first, last):
        return {
            name: [
                rdmad.Shard(part[i], (4 * part.shape[1], 200), (i * part.shape[1], 0))
                for i in range(first, last)
            ]
            for name, part in heads.items()
        }

    expected = all_quantised({name: part.reshape(-1, 200) for name, part in heads.items()})
    for version, ends in enumerate([[(0, 4)], [(0, 3), (3, 4)]], 1):
        commit_together([client], [form(groups(*end)) for end in ends], version)
        assert same(client.pull("m"), expected)


def test_very_many_maxima_go_in_batches(clients):
    experts, long = weight(150_000, 2, 1), weight(3, 70_000)
    parts = [
        {"experts": box_of(experts, (0, rank, 0), (150_000, 1, 1)), "long": rows(long, *ends)}
        for rank, ends in enumerate([(0, 1), (1, 3)])
    ]
    for part in parts:
        part["again"] = rdmad.Shard(-part["experts"].tensor, experts.shape, part["experts"].offset)
    commit_together(clients, [parts[0], dict(reversed(parts[1].items()))])
    pulled = clients[0].pull("m", version=1)
    scales = experts.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 448
    expected = quantised("long", long)
    for name, sign in [("experts", 1), ("again", -1)]:
        expected[name] = (sign * experts / scales).to(torch.float8_e4m3fn)
        expected[f"{name}_scale_inv"] = scales
    assert same(pulled, expected)


def test_a_rank_that_shares_no_scale_waits_for_nobody_and_may_come_last(client):
    cut, own = weight(100, 8), weight(100, 8, seed=1)
    place = {"version": 1, "world_size": 4, "fp8": "block", "timeout": 30}

    async def push_the_cut_rows():
        return await asyncio.gather(
            client.push_async("m", {"cut": rows(cut, 0, 30)}, rank=1, **place),
            client.push_async("m", {"cut": rows(cut, 30, 100)}, rank=2, **place),
        )

    pushes = [client.push("m", {"own": own}, rank=0, **place), *asyncio.run(push_the_cut_rows())]
    for push in [*pushes, client.push("m", {}, rank=3, **place)]:
        push.wait_committed()
    assert same(client.pull("m"), all_quantised({"cut": cut, "own": own}))


@pytest.mark.parametrize("kind", ["block", "tensor"])
@pytest.mark.parametrize("form", [dict, lambda part: iter(part.items())], ids=["dict", "iterator"])
def test_ties_share_their_scales(client, daemon, form, kind):
    tied = weight(400, 130)
    shares = [rows(tied, 0, 200), rows(tied, 200, 210), rows(tied, 210, 400)]
    for version in (1, 2):
        commit_together([client], [form({"a": s, "b": s}) for s in shares], version, fp8=kind)
        assert same(client.pull("m"), all_quantised({"a": tied, "b": tied}, kind))
        assert stored_bytes(daemon) == sum(t.nbytes for t in quantised("a", tied, kind).values())


def test_a_buffer_whose_cut_rows_changed_unseen_is_no_tie(client):
    whole = weight(300, 8)
    changed = whole.clone()
    changed[190:210] *= 2

    def generate(start, end):
        shard = rdmad.Shard(whole[start:end].clone(), whole.shape, (start, 0))
        yield "a", shard
        shard.tensor.numpy()[...] = changed[start:end].numpy()
        yield "b", shard

    commit_together([client], [generate(0, 200), generate(200, 300)])
    assert same(client.pull("m"), all_quantised({"a": whole, "b": changed}))


def halves(top, bottom=None):
    bottom = top if bottom is None else bottom
    return [{"w": [rows(top, 0, 50)]}, {"w": [rows(bottom, 50, 100)]}]


@forms
def test_a_nan_is_an_error_on_every_rank_and_the_step_can_be_pushed_again(clients, form):
    good, bad = weight(100, 8), weight(100, 8)
    bad[99, 7] = torch.nan
    waiting, failing = start_ranks(clients, [form(part) for part in halves(good, bad)])
    with raises(rdmad.InvalidArgumentError, "'w'", "[50:100, 0:8] holds a NaN"):
        failing.result()
    with raises(rdmad.AbortedError, "rank 1", "'w'", "a NaN"):
        waiting.result()
    again = weight(100, 8) / 5  # Nothing of the first try's maxima may be left.
    commit_together(clients, [form(part) for part in halves(again)])
    assert same(clients[0].pull("m", version=1), quantised("w", again))


def test_a_generator_that_raises_ends_the_others_wait(clients):
    def generate():
        yield from halves(weight(100, 8))[1].items()
        raise RuntimeError("out of memory")

    waiting, _ = start_ranks(clients, [halves(weight(100, 8))[0], generate()])
    with raises(rdmad.AbortedError, "rank 1", "out of memory"):
        waiting.result()


def test_cancelling_a_rank_ends_its_wait_and_the_version(client):
    place = {"version": 1, "world_size": 2, "fp8": "block"}
    top, bottom = halves(weight(100, 8))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(client.push_async("m", top, **place), 0.3))
    with raises(rdmad.AbortedError, "rank 0 gave up"):
        client.push("m", bottom, rank=1, **place)


def test_a_timeout_names_the_block_that_no_rank_completed(client):
    place = {"version": 1, "world_size": 2}
    top, bottom = halves(weight(100, 8))
    unquantised = client.push("m", bottom, rank=1, **place)
    began = time.monotonic()
    with raises(rdmad.DeadlineExceededError, "block [0:100, 0:8] of tensor 'w'", "the same fp8"):
        client.push("m", top, fp8="block", timeout=0.5, **place)
    assert time.monotonic() - began < 5
    with raises(rdmad.AbortedError, "rank 0", "of tensor 'w'"):
        unquantised.wait_committed()


@pytest.mark.parametrize(
    ("second", "phrase"),
    [
        (rows(2 * weight(100, 8), 0, 50), "both pushed box [0:50, 0:8], with different values"),
        (rows(weight(101, 8), 50, 101), "the same global shape"),
        (rows(weight(100, 8), 40, 100), "overlaps"),
    ],
    ids=["replicas", "shapes", "overlap"],
)
def test_ranks_whose_shards_do_not_fit_together_are_all_told(client, second, phrase):
    for rank in start_ranks([client], [halves(weight(100, 8))[0], {"w": second}]):
        with raises(rdmad.Error, "'w'", phrase):
            rank.result()
    assert client.versions("m") == []


@forms
@pytest.mark.parametrize("kind", ["block", "tensor"])
def test_a_lone_rank_with_a_gap_is_refused_at_once(client, form, kind):
    with raises(rdmad.InvalidArgumentError, "'w'", "400 elements are in no shard", "every rank"):
        client.push("m", form(halves(weight(100, 8))[0]), fp8=kind)
