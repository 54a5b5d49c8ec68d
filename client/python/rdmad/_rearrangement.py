"""Applies code that was written for whole tensors to one rank's shards, with no copy."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from rdmad._errors import InvalidArgumentError
from rdmad._frameworks import export_torch
from rdmad._local import boxes_of, whole_of
from rdmad._pieces import Dims, Piece
from rdmad._shard import Replica, Shard
from rdmad._tracing import PADDING, Traced

_Geometry = list[tuple[Dims, Dims, Dims, Dims]]


class _Result(NamedTuple):
    name: str
    sources: list[str]
    pieces: list[Piece] | None  # None if the result is just its one source, renamed.


class Rearrangement:
    """One trace of `function`. It keeps no tensor, and can be reused for tensors that it `fits`.

    Args:
        function: Maps whole tensors by name to other tensors. It may only move or drop elements.
        tensors: This rank's values, of any kind that `push` takes.

    Attributes:
        shapes, dtypes: Those of every result, whether or not this rank holds any of it.
        origins: For every result, the name of a tensor that it is made from.
        dropped: The tensors from which no result is made.
    """

    def __init__(
        self, function: Callable[[dict[str, Any]], Mapping[str, Any]], tensors: Mapping[str, Any]
    ) -> None:
        self._wholes = {name: whole_of(value) for name, value in tensors.items()}
        self._boxes: list[tuple[str, int]] = []  # By Piece.source: a name, and its box's index.
        # In inference mode, torch would not decompose its operations into the few that we trace.
        with torch.inference_mode(False), torch.no_grad():
            given = {name: self._trace(name, value) for name, value in tensors.items()}
            made = dict(function(dict(given)))
        for name, result in made.items():
            if not isinstance(result, Traced):
                raise InvalidArgumentError(
                    f"the checkpoint's {name!r} is not made from any of the model's tensors; "
                    "convert the model yourself, and give its tensors by name"
                )
        self.shapes = {name: tuple(result.shape) for name, result in made.items()}
        self.dtypes = {name: result.dtype for name, result in made.items()}
        self.origins = {name: result.origin for name, result in made.items()}
        self.dropped = tensors.keys() - {name for r in made.values() for name in r.origins}

        results = [self._read(name, result, given) for name, result in made.items()]
        position = {name: index for index, name in enumerate(tensors)}
        self._results = sorted(
            (result for result in results if result.sources),
            key=lambda result: position[result.sources[0]],
        )
        self._last_use = {name: r.name for r in self._results for name in r.sources}
        cut = {name for r in self._results if r.pieces is not None for name in r.sources}
        # Unused here, but maybe not with other boxes.
        cut |= tensors.keys() - self._last_use.keys()
        self._geometries = {name: _geometry(name, tensors[name]) for name in cut}

    def fits(self, tensors: Mapping[str, Any]) -> bool:
        """Whether `tensors` are laid out as the traced tensors were."""
        return (
            tensors.keys() == self._wholes.keys()
            and all(whole_of(value) == self._wholes[name] for name, value in tensors.items())
            and all(_geometry(name, tensors[name]) == old for name, old in self._geometries.items())
        )

    def apply(self, tensors: Mapping[str, Any], *, writing: bool = False) -> dict[str, Any]:
        """Returns views of the results that this rank holds any part of.

        Args:
            writing: Leaves out padding, which has no memory.
        """
        return dict(self.each(tensors, writing=writing))

    def each(
        self, tensors: Mapping[str, Any], *, writing: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Like `apply`, but lazy. Looks each source up once, and drops it after its last use."""
        held: dict[str, Any] = {}
        boxes: dict[str, list[Shard]] = {}
        for name, sources, pieces in self._results:
            for source in sources:
                if source not in held:
                    held[source] = tensors[source]
                if pieces is not None and source not in boxes:
                    boxes[source] = _checked_boxes(source, held[source], writing)
            if pieces is None:
                yield name, held[sources[0]]
            else:
                kept = [piece for piece in pieces if not (writing and piece.source == PADDING)]
                yield name, self._views(name, kept, boxes, boxes[sources[0]][0])
            for source in sources:
                if self._last_use[source] == name:
                    del held[source]
                    boxes.pop(source, None)

    def sources_of(self, names: set[str]) -> set[str]:
        return {source for r in self._results if r.name in names for source in r.sources}

    def results_of(self, names: set[str]) -> list[str]:
        return [result.name for result in self._results if not names.isdisjoint(result.sources)]

    def _trace(self, name: str, value: Any) -> Traced:
        pieces = []
        for index, box in enumerate(boxes_of(name, value)):
            if box.tensor.numel():
                extent, source = tuple(box.tensor.shape), len(self._boxes)
                pieces.append(Piece(box.offset, extent, source, 0, box.tensor.stride()))
                self._boxes.append((name, index))
        return Traced(*self._wholes[name], pieces, name)

    def _read(self, name: str, result: Traced, given: Mapping[str, Traced]) -> _Result:
        origin = given[result.origin]
        is_same = result is origin or (result.pieces and result.pieces == origin.pieces)
        if is_same and result.shape == origin.shape:
            return _Result(name, [result.origin], None)
        sources = [self._boxes[p.source][0] for p in result.pieces if p.source != PADDING]
        return _Result(name, list(dict.fromkeys(sources)), result.pieces)

    def _views(
        self, name: str, pieces: list[Piece], boxes: Mapping[str, list[Shard]], first: Shard
    ) -> Any:
        shape, views = self.shapes[name], []
        for offset, extent, source, start, strides in pieces:
            if source == PADDING:
                box = type(first)(first.tensor.new_zeros(()), ())
            else:
                owner, index = self._boxes[source]
                box = boxes[owner][index]
            view = box.tensor.as_strided(extent, strides, box.tensor.storage_offset() + start)
            if extent == shape and not isinstance(box, Replica):
                return view
            views.append(type(box)(view, shape, offset))
        return views[0] if len(views) == 1 else views


def _geometry(name: str, value: Any) -> _Geometry:
    return [
        (box.global_shape, box.offset, tuple(box.tensor.shape), box.tensor.stride())
        for box in boxes_of(name, value)
    ]


def _checked_boxes(name: str, value: Any, writing: bool) -> list[Shard]:
    """Returns detached boxes, after checking their memory. A later view would hide the cause."""
    boxes = boxes_of(name, value)
    for box in boxes:
        _, _, (_, size) = export_torch(name, box.tensor, writing)
        if box.tensor.numel() and not size:
            raise InvalidArgumentError(
                f"tensor {name!r} has had its memory freed; bring it back if it is offloaded"
            )
    return [type(box)(box.tensor.detach(), box.global_shape, box.offset) for box in boxes]
