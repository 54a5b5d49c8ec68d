"""Converts a strided view of a dense tensor to the box that the view lies in."""

import math
from dataclasses import dataclass
from typing import Any

import torch

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    offset: Dims
    extent: Dims

    @staticmethod
    def whole(shape: Dims) -> "Box":
        return Box((0,) * len(shape), shape)

    def contains(self, other: "Box") -> bool:
        sides = zip(self.offset, self.extent, other.offset, other.extent, strict=True)
        return all(a <= b and b + m <= a + n for a, n, b, m in sides)

    def meets(self, other: "Box") -> bool:
        sides = zip(self.offset, self.extent, other.offset, other.extent, strict=True)
        return all(a < b + m and b < a + n for a, n, b, m in sides)


def _unravel(position: int, shape: Dims) -> Dims:
    return tuple(position // math.prod(shape[d + 1 :]) % shape[d] for d in range(len(shape)))


def _steps(view: Any, shape: Dims) -> list[Dims]:
    """Returns, for each of the view's dimensions, how far one step moves in each of `shape`'s."""
    sides = zip(view.shape, view.stride(), strict=True)
    return [_unravel(stride if size > 1 else 0, shape) for size, stride in sides]


def bound(view: Any, shape: Dims) -> Box:
    """Returns the smallest box of a tensor of `shape` that holds `view`, which is not empty."""
    offset = _unravel(view.storage_offset(), shape)
    moves = list(zip(view.shape, _steps(view, shape), strict=True))
    extent = tuple(1 + sum((n - 1) * step[d] for n, step in moves) for d in range(len(shape)))
    if Box.whole(shape).contains(box := Box(offset, extent)):
        return box
    # A flattened view crosses the ends of rows, so take every row that it touches whole.
    reach = sum((n - 1) * stride for n, stride in zip(view.shape, view.stride(), strict=True))
    last = _unravel(view.storage_offset() + reach, shape)
    d = next(d for d in range(len(shape)) if offset[d] != last[d])
    rest = shape[d + 1 :]
    return Box((*offset[: d + 1], *[0] * len(rest)), (*[1] * d, last[d] - offset[d] + 1, *rest))


def cut(view: Any, shape: Dims, box: Box, values: Any) -> Any:
    """Returns `view` rebuilt on `values`, a dense tensor that holds `box`.

    `box` must contain `bound(view, shape)`.
    """
    if box.extent == shape:
        strides, start = view.stride(), view.storage_offset()
    else:
        dense = torch.empty(box.extent, device="meta").stride()

        def distance(steps: Dims) -> int:
            return int(sum(n * stride for n, stride in zip(steps, dense, strict=True)))

        strides = [distance(step) for step in _steps(view, shape)]
        start = distance(_unravel(view.storage_offset(), shape)) - distance(box.offset)
    return values.as_strided(view.shape, strides, values.storage_offset() + start)


def strides_for_box(view: Any, shape: Dims, target: Any) -> Dims | None:
    """Returns strides that put each element of the view's box where `target.copy_(view)` would.

    Returns None if there are no such strides, or the view does not fill its box.
    """
    box = bound(view, shape)
    if view.numel() != math.prod(box.extent) or view.numel() != target.numel():
        return None
    # The view's dimensions, in the order in which they run through the box.
    in_box = cut(view, shape, box, torch.empty(box.extent, device="meta"))
    order = sorted(range(view.ndim), key=in_box.stride, reverse=True)
    if not in_box.permute(order).is_contiguous():
        return None
    try:
        return tuple(target.view(view.shape).permute(order).view(box.extent).stride())
    except (RuntimeError, ValueError):  # Dimensions that would have to merge are not adjacent.
        return None
