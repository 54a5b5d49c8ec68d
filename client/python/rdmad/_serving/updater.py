"""Brings one rank of an inference engine to a version, through the engine's own loader."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import rdmad
from rdmad._core import has_adapter_mark
from rdmad._destination import destination_of
from rdmad._frameworks import torch_dtype
from rdmad._serving.rehearsal import Specs, rehearse
from rdmad._serving.stand_in import StandIn
from rdmad._serving.windows import Box, bound, cut

_NAMES_LISTED = 5
_GLANCE_SECONDS = 0.25  # For a version that is listed, when generation waits meanwhile.
# Parameters that a quantised model may make for itself.
_OPTIONAL = (
    *(f"{kind}_{what}" for kind in (".q", ".k", ".v", ".prob") for what in ("scale", "zero_point")),
    *("input_scale", "input_scale_ub"),
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """Which weights to load.

    `strict` refuses a version that leaves a parameter unfilled, or has adapters that the loader
    would pass over.
    """

    model: str = "policy"
    version: int | None = None
    run: str | None = None
    strict: bool = True
    timeout: float = 300


class _Pending(NamedTuple):
    request: Request
    run: str
    staged: rdmad.Staged


class Engine:
    """What differs between engines. This will do for one whose loader may simply run again."""

    def __init__(self, model: Any, *groups: Any) -> None:
        self.model = model
        self.groups = groups  # One for each axis of the replica's ranks, on the CPU.

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the model's parameters have the layout that its loader fills."""
        return contextlib.nullcontext()

    def reloading(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def cannot_keep(self, unfilled: list[str], touched: set[str]) -> list[str]:
        """Which of the parameters that a version leaves unfilled would lose their values."""
        return []


class Updater:
    """Every rank of a replica must make the same calls. If any fails, none loads.

    Args:
        connect: Gives the client, which is then not this one's to close.
    """

    def __init__(self, engine: Engine, connect: Callable[[], rdmad.Client] | None = None) -> None:
        self._engine = engine
        self._connect = connect
        self._client: rdmad.Client | None = None
        self._specs: Specs | None = None
        self._boxes: dict[str, list[Box]] | None = None  # None if whole tensors are needed.
        self._unfilled: list[str] = []
        self._unkept: list[str] = []
        self._pending: _Pending | None = None

    def stage(self, request: Request, *, wait: bool) -> bool:
        """Starts to fetch this rank's slices, unless it has. Returns whether they are here."""
        failure: Exception | None = None
        outcome = None
        try:
            staged = self._stage(request, wait=wait)
            if staged is not None and (wait or staged.ready()):
                outcome = staged.run, staged.version
        except Exception as error:
            failure = error
        outcomes = self._gather((None if failure is None else str(failure), outcome))
        found = {version for _, version in outcomes}
        if failure is None and (errors := [text for text, _ in outcomes if text is not None]):
            failure = rdmad.AbortedError(f"another rank of this replica failed: {errors[0]}")
        if failure is None and len(found - {None}) > 1:
            failure = rdmad.AbortedError("the ranks found different newest versions; try again")
        if failure is not None:
            self.cancel()
            raise failure
        return None not in found

    def install(self, request: Request) -> rdmad.PullReport:
        self.stage(request, wait=True)
        assert self._pending is not None
        staged, self._pending = self._pending.staged, None
        with staged:
            self._load(staged._map("torch"), strict=request.strict)
            staged._confirm(is_ending=True)
            return staged.wait()

    def cancel(self) -> None:
        if self._pending is not None:
            self._pending.staged.close()
            self._pending = None

    def close(self) -> None:
        self.cancel()
        client, self._client = self._client, None
        if client is not None and self._connect is None:
            client.close()

    def _stage(self, request: Request, *, wait: bool) -> rdmad.Staged | None:
        """Returns None if the version has yet to commit, unless it should wait."""
        self._client = self._client or (self._connect or rdmad.connect)()
        listed = self._client.versions(request.model)
        if self._pending is not None and self._pending.request == request:
            # A trainer that has restarted may have pushed that number again.
            runs = {entry.run for entry in listed} if request.run is None else set()
            if runs <= {self._pending.run}:
                return self._pending.staged
        self.cancel()
        if not wait and all(entry.version < (request.version or 0) for entry in listed):
            return None
        try:
            contents = self._client.describe(
                request.model,
                version=request.version,
                run=request.run,
                timeout=request.timeout if wait else min(request.timeout, _GLANCE_SECONDS),
            )
        except rdmad.DeadlineExceededError:
            if wait:
                raise
            return None  # What is listed is an earlier job's, or its layout is still on its way.
        self._learn(contents)
        if unfilled := self._unfilled if request.strict else self._unkept:
            keepable = ", or set strict to false to keep their values" if not self._unkept else ""
            raise rdmad.InvalidArgumentError(
                f"version {contents.version} of model {request.model!r} would leave "
                f"{len(unfilled)} parameters unfilled, such as {unfilled[:_NAMES_LISTED]}; push "
                f"them under the checkpoint's names{keepable}"
            )
        slices = self._describe_slices()
        if slices is None and request.strict:
            self._check_no_adapters(contents)
        staged = self._client._stage_into(
            request.model,
            destination_of(slices),
            version=contents.version,
            run=contents.run,
            strict=request.strict or not slices,  # To load nothing is never a partial update.
            timeout=request.timeout,
            any_scale_cuts=True,  # The loader knows which scales its slices need.
        )
        self._pending = _Pending(request, contents.run, staged)
        return staged

    def _load(self, tensors: rdmad.Tensors, *, strict: bool) -> None:
        with torch.no_grad(), self._engine.reloading():
            loaded = self._engine.model.load_weights(self._feed(tensors))
        if self._boxes is None and strict and loaded is not None:
            self._check_afterwards(set(loaded))
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # It may still be reading the views.

    def _learn(self, contents: rdmad.Contents) -> None:
        specs = {name: (torch_dtype(d), shape) for name, (d, shape) in contents.tensors.items()}
        specs |= {name: specs[target] for name, target in contents.aliases.items()}
        if specs == self._specs:
            return
        required = self._list_required()
        try:
            with self._engine.rehearsing():
                lesson = rehearse(self._engine.model, specs)
        except Exception as error:
            if not _needs_values(error):
                raise rdmad.InvalidArgumentError(
                    f"the engine's loader refuses version {contents.version} "
                    f"({type(error).__name__}: {error}); push the checkpoint's names and shapes"
                ) from error
            warnings.warn(
                f"this rank's slices cannot be learned from the engine's loader ({error}), so it "
                "fetches whole tensors, and can tell only afterwards whether they filled the model",
                rdmad.FallbackWarning,
                stacklevel=1,
            )
            self._specs, self._boxes, self._unfilled, self._unkept = specs, None, [], []
            return
        self._specs, self._boxes = specs, lesson.boxes
        self._unfilled = sorted(min(names) for names in required if names <= lesson.unfilled)
        self._unkept = self._engine.cannot_keep(self._unfilled, lesson.touched)

    def _list_required(self) -> list[set[str]]:
        """The names of each parameter that a whole version fills. A tied one has several."""
        names: dict[int, set[str]] = {}
        for name, parameter in self._engine.model.named_parameters(remove_duplicate=False):
            if not name.endswith(_OPTIONAL):
                names.setdefault(id(parameter), set()).add(name)
        return list(names.values())

    def _check_no_adapters(self, contents: rdmad.Contents) -> None:
        """Where every name is fetched, the daemon cannot tell which the loader passes over."""
        adapter = next(filter(has_adapter_mark, contents.tensors), None)
        own = (name for name, _ in self._engine.model.named_parameters())
        if adapter and not any(map(has_adapter_mark, own)):
            raise rdmad.InvalidArgumentError(
                f"version {contents.version} has the adapter {adapter!r}, and the model has none; "
                "merge the adapters before the push, or set strict to false to leave them out"
            )

    def _check_afterwards(self, loaded: set[str]) -> None:
        if lacking := sorted(min(names) for names in self._list_required() if not names & loaded):
            raise rdmad.DataLossError(
                f"the version was loaded, but lacks {lacking[:_NAMES_LISTED]}, so the model is "
                "not whole; push every tensor, and update again"
            )

    def _describe_slices(self) -> dict[str, list[rdmad.Shard]] | None:
        """They are never installed, so their memory is never touched, and takes no room."""
        if self._specs is None or self._boxes is None:
            return None
        wanted = {}
        for name, boxes in self._boxes.items():
            dtype, shape = self._specs[name]
            wanted[name] = [
                rdmad.Shard(torch.empty(box.extent, dtype=dtype, device="cpu"), shape, box.offset)
                for box in boxes
            ]
        return wanted

    def _feed(self, tensors: rdmad.Tensors) -> Iterator[tuple[str, Any]]:
        if self._specs is None or self._boxes is None:
            yield from tensors.items()
            return
        for name, (dtype, shape) in self._specs.items():
            boxes = self._boxes.get(name, [])
            if boxes == [Box.whole(shape)]:
                yield name, tensors[name][0]
                continue
            slices = list(zip(boxes, tensors.get(name, []), strict=True))
            whole = torch.empty(shape, dtype=dtype, device="meta")
            yield name, StandIn(whole, functools.partial(_read, name, shape, slices))

    def _gather(self, value: Any) -> list[Any]:
        values = [value]
        for group in self._engine.groups:
            gathered: list[Any] = [None] * torch.distributed.get_world_size(group)
            torch.distributed.all_gather_object(gathered, values, group=group)
            values = [item for items in gathered for item in items]
        return values


def _needs_values(error: Exception) -> bool:
    """Whether a rehearsal failed only for being one. Anything else would fail a load half-way."""
    text = str(error).lower()
    return any(word in text for word in ("meta", "the loader ", "subclass"))


def _read(name: str, shape: tuple[int, ...], slices: list[tuple[Box, Any]], view: Any) -> Any:
    if view.numel() == 0:
        return torch.empty(view.shape, dtype=view.dtype, device="cpu")
    wanted = bound(view, shape)
    for box, values in slices:
        if box.contains(wanted):
            return cut(view, shape, box, values)
    raise rdmad.DataLossError(
        f"the engine's loader reads other parts of tensor {name!r} than it did when they were "
        "learned, so the model may be partly loaded; restart this replica"
    )
