"""The report of a pull, and the warning that weights took a slower path."""

import functools
import sys
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from rdmad import _core
from rdmad._errors import FallbackWarning, NextRunWarning


@dataclass(frozen=True, kw_only=True)
class Route:
    """The transport that brought bytes from one node, and the reason for that choice."""

    node: str
    transport: str
    reason: str
    fallback_cause: str
    """Why preferred transports were not used. Empty if `transport` is the first choice."""


@dataclass(frozen=True, kw_only=True)
class PullReport:
    """What a pull fetched, from where, and how long it took."""

    version: int
    run: str
    bytes: int
    """The size of what was pulled. Tied names count once."""
    bytes_by_transport: dict[str, int]
    wire_bytes: int
    """Bytes that crossed between nodes. With deltas, this can be far less than `bytes`."""
    routes: list[Route]
    seconds: float
    """From the request to the end of the install."""
    transfer_seconds: float
    install_seconds: float
    missing: list[str]
    """Wanted names that the version lacks, if the pull had `strict=False`."""
    unread: list[str]
    """Pushed names that this pull did not ask for."""
    passed_over: list[int]
    """Newer versions that were skipped, because the nodes that held them were lost."""
    gpu_bytes: int
    """The part of `bytes` that was staged on the reader's GPU."""
    host_staging: str
    """Why bytes for a GPU went through host memory. Empty if none did."""
    host_staging_is_planned: bool
    """True if the only reason in `host_staging` is that the GPU had no more room."""


class Tensors(dict[str, Any]):
    """A dict of a version's tensors by name, with the pull's PullReport in `report`."""

    report: PullReport

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an OrderedDict, like a state dict, so that torch.load accepts it."""
        return OrderedDict, (), None, None, iter(self.items())


@functools.lru_cache(maxsize=4)
def _read_names(native: _core.NameList) -> list[str]:
    return native.read()


def read_report(native: _core.Report) -> PullReport:
    return PullReport(
        version=native.version,
        run=native.run,
        bytes=native.bytes,
        bytes_by_transport=native.bytes_by_transport,
        wire_bytes=native.wire_bytes,
        routes=[
            Route(
                node=r.node, transport=r.transport, reason=r.reason, fallback_cause=r.fallback_cause
            )
            for r in native.routes
        ],
        seconds=native.seconds,
        transfer_seconds=native.transfer_seconds,
        install_seconds=native.install_seconds,
        missing=native.missing,
        unread=list(_read_names(native.unread)),
        passed_over=native.passed_over,
        gpu_bytes=native.gpu_bytes,
        host_staging=native.host_staging,
        host_staging_is_planned=native.host_staging_is_planned,
    )


class FallbackWatch:
    """Warns once when weights from a node start to take a slower path, not at every step."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()
        self._told_of_staging: set[str] = set()

    def check_staging(self, why: str, *, is_planned: bool) -> None:
        """Warns of unplanned host staging, once for each code in brackets that ends `why`."""
        kind = why.rpartition(" ")[2]
        if why and not is_planned and kind not in self._told_of_staging:
            self._told_of_staging.add(kind)
            message = f"GPU weights go through host memory, which is slower: {why}"
            warnings.warn(message, FallbackWarning, stacklevel=_depth_of_caller())

    def check(self, report: PullReport) -> None:
        self.check_staging(report.host_staging, is_planned=report.host_staging_is_planned)
        recovered = {route.node for route in report.routes if not route.fallback_cause}
        slow = [route for route in report.routes if route.fallback_cause]
        fresh = [route for route in slow if (route.node, route.transport) not in self._known]
        self._known = {known for known in self._known if known[0] not in recovered}
        self._known |= {(route.node, route.transport) for route in slow}
        if fresh:
            warnings.warn(_explain(fresh), FallbackWarning, stacklevel=_depth_of_caller())


def warn_of_next_run(message: str) -> None:
    """Issues a NextRunWarning. The extension calls this during a wait."""
    warnings.warn(message, NextRunWarning, stacklevel=_depth_of_caller())


def _explain(routes: list[Route]) -> str:
    first = routes[0]
    others = len({route.node for route in routes}) - 1
    return (
        f"weights from node {first.node!r}{f' and {others} more' if others else ''} take a slower "
        f"way. {first.reason}"
    )


def _depth_of_caller() -> int:
    """Returns the `stacklevel`, for our caller's warning, of the first frame outside rdmad."""
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        depth, frame = depth + 1, frame.f_back
    return depth
