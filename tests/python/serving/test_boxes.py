import math
import random

import torch

from rdmad._serving import boxes

SHAPE = (4, 6, 8)


def random_views(whole):
    dice = random.Random(0)
    for _ in range(2000):
        view = whole
        for _ in range(dice.randrange(4)):
            if view.ndim == 0:
                break
            d = dice.randrange(view.ndim)
            start = dice.randrange(view.shape[d])
            view = dice.choice(
                [
                    view.narrow(d, start, dice.randint(1, view.shape[d] - start)),
                    view.select(d, start),
                    view.transpose(0, d),
                    view[:: dice.randint(1, 3)],
                    view.unsqueeze(d).expand(*view.shape[:d], 2, *view.shape[d:]),
                    view.view(-1) if view.is_contiguous() else view,
                    view.unflatten(d, (2, -1)) if view.shape[d] % 2 == 0 else view,
                ]
            )
        yield view


def values_in(whole, box):
    return whole[tuple(slice(o, o + n) for o, n in zip(box.offset, box.extent, strict=True))]


def test_any_view_is_cut_from_its_bound():
    whole = torch.arange(math.prod(SHAPE)).reshape(SHAPE)
    for view in random_views(whole):
        box = boxes.bound(view, SHAPE)
        assert torch.equal(boxes.cut(view, SHAPE, box, values_in(whole, box).contiguous()), view)


def test_a_box_with_the_strides_found_lands_as_the_copy_of_its_view_does():
    whole, found = torch.arange(math.prod(SHAPE)).reshape(SHAPE), 0
    for number, view in enumerate(random_views(whole)):
        rooms = [torch.zeros([n + number % 2 for n in view.shape], dtype=int) for _ in "ab"]
        targets = [room[tuple(map(slice, view.shape))] for room in rooms]
        if (strides := boxes.strides_for_box(view, SHAPE, targets[0])) is not None:
            box, found = boxes.bound(view, SHAPE), found + 1
            targets[0].as_strided(box.extent, strides).copy_(values_in(whole, box))
            targets[1].copy_(view)
            assert torch.equal(*rooms)
    assert found > 1000
