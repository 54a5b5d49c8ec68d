"""A version on its way to this node, or here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rdmad import _core, _frameworks
from rdmad._arguments import whole_number
from rdmad._destination import Destination, Shards, Wanted, Write, destination_of, forget_casts
from rdmad._errors import FailedPreconditionError
from rdmad._frameworks import Framework
from rdmad._intake import Module, NamedTensors, destinations
from rdmad._report import PullReport, Tensors, read_report
from rdmad._threads import Exclusive, awaitable, in_thread

_WINDOW_BYTES = 384 * 2**20


class Staged:
    """A version that is being fetched while inference goes on.

    It keeps that version's memory from being reused until it is closed, by `with` or otherwise.
    """

    def __init__(
        self,
        native: _core.Staged,
        into: Destination | None,
        on_arrival: Callable[[PullReport], None],
        *,
        close_after_install: bool = False,
    ) -> None:
        self._native = Exclusive(native, "staged version")
        self._into = into
        self._memos = into.memos if into else None
        self._has_destination = into is not None
        self._on_arrival = on_arrival
        self._close_after_install = close_after_install
        self._report: PullReport | None = None
        self._unended_read: Iterator[object] | None = None  # It has yielded its last.

    def __enter__(self) -> "Staged":
        self._close_after_install = False
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with contextlib.closing(self):
            if error_type is None and self._unended_read is not None:
                next(self._unended_read, None)

    async def __aenter__(self) -> "Staged":
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__(*error)

    @property
    def version(self) -> int:
        """Waits, if it is not known yet."""
        return self.wait().version

    @property
    def run(self) -> str:
        """Waits, if it is not known yet."""
        return self.wait().run

    def ready(self) -> bool:
        """Whether `install` could start at once. Does not wait."""
        if self._native.busy:
            return self._report is not None
        return self._native.call(_core.Staged.ready)

    def wait(self) -> PullReport:
        """Returns once every wanted byte is on this node and checked. Writes nothing."""
        if self._report is None:
            self._report = read_report(self._native.call(_core.Staged.report))
            self._on_arrival(self._report)
        return self._report

    def install(self, into: Module | NamedTensors | None = None) -> PullReport:
        """Waits, then writes every tensor, or raises an Error and has written none.

        Their memory is checked now, and looked up again if it has changed. So it may have been
        freed and allocated meanwhile.

        Args:
            into: In place of the module or tensors that were staged for, if replaced. The
                names, their order, the dtypes and the boxes must be the same.
        """
        other = destination_of(into, self._memos)
        del into
        return self._install_into(other, during_call=other is not None)

    async def install_async(self, into: Module | NamedTensors | None = None) -> PullReport:
        """The awaitable form of `install`."""
        other = destination_of(into, self._memos)
        del into
        try:
            return await in_thread(lambda: self._install_into(other, during_call=False))
        finally:
            forget_casts()

    def tensors(self, framework: Framework | None = None) -> Tensors:
        """Waits, then returns what was staged as views of the daemon's memory.

        The views hold the version's lease for as long as any of them lives. Writing to one changes
        it for nobody else. A name that was given a list, or has several boxes, gets a list.

        Args:
            framework: By default torch if it has been imported, and otherwise NumPy.
        """
        tensors = self._map(_frameworks.choose(framework))
        self._native.call(_core.Staged.mark_installed)
        return tensors

    def read(self, window_bytes: int = _WINDOW_BYTES) -> Iterator[tuple[str, Any]]:
        """Waits, then yields each name and torch tensor that was wanted, in order, for a loader.

        For `Wants` on a GPU, they pass through a window of its memory, and the next are copied
        while these are used, on any stream. One that is kept stays right, and the window then
        takes more memory. The reader counts as serving the version when the iterator ends, or
        when a `with` block in which all were read ends with no error.

        Args:
            window_bytes: It takes more only for a tensor that is over a third of this.
        """
        into = self._into
        if not isinstance(into, Wanted):
            raise FailedPreconditionError("only a stage of Wants can be read, until it is closed")
        size_bytes = whole_number("window_bytes", window_bytes, least=1, bits=63)
        for name, dtype, shape in into.shards():  # Before the loader has written any (WHOLE).
            _frameworks.check_for_torch(name, dtype, shape)
        self.wait()
        if into.device is None:
            pairs = self._yield_views(self._native.call(_core.Staged.map))
        else:
            pairs = self._yield_window(self._native.call(_core.Staged.read, size_bytes))
        return self._yield_all(pairs, len(into.shards()))

    def close(self) -> None:
        """Cancels the fetch, or ends the lease. Views that `tensors` gave keep theirs."""
        self._native.close()
        self._unended_read = None
        self._into = None  # Its tensors would count among the holders of the next step's memory.

    wait_async = awaitable(wait)

    def _yield_all(self, pairs: Iterator[tuple[str, Any]], count: int) -> Iterator[tuple[str, Any]]:
        for number, pair in enumerate(pairs, start=1):
            if number == count:  # A loader that counts them, as zip() does, asks for no more.
                self._unended_read = pairs
            yield pair
        self._unended_read = None
        if self._close_after_install:
            self.close()

    def _yield_views(self, mapped: _core.StagedTensors) -> Iterator[tuple[str, Any]]:
        for index, (name, dtype, shape) in enumerate(mapped.shards()):
            yield name, _frameworks.make_tensor("torch", name, dtype, shape, mapped.view(index))
        self._confirm(is_ending=False)

    def _yield_window(self, window: _core.Window) -> Iterator[tuple[str, Any]]:
        while group := window.next():
            for index, (name, dtype, shape) in enumerate(group.shards()):
                yield name, _frameworks.adopt_tensor(name, dtype, shape, group.export(index))

    def _install_into(self, other: Destination | None, *, during_call: bool) -> PullReport:
        is_ending = self._close_after_install
        report = self._apply(self._prepare(other, during_call=during_call), is_ending=is_ending)
        if is_ending:
            self.close()
        return report

    def _prepare(self, other: Destination | None, *, during_call: bool) -> Write:
        if not self._has_destination:
            raise FailedPreconditionError(
                "this was staged without `into`, so it cannot be installed; use tensors()"
            )
        self.wait()
        into = self._into
        if into is None:
            raise self._native.closed_error()
        return (other or into).prepare(during_call=during_call)

    def _apply(self, write: Write, *, is_ending: bool) -> PullReport:
        report = write.apply(self._write, self.wait().missing)
        self._confirm(is_ending=is_ending)
        return report

    def _write(self, shards: Shards) -> PullReport:
        self._report = read_report(self._native.call(_core.Staged.write, shards))
        return self._report

    def _confirm(self, *, is_ending: bool) -> None:
        """Only now does this reader count as serving the version (CURRENT).

        Args:
            is_ending: The caller closes this next, so one call to the daemon can tell of both.
        """
        # If another thread has closed this meanwhile, the install has still succeeded.
        with contextlib.suppress(FailedPreconditionError):
            self._native.call(_core.Staged.confirm_install, is_ending)

    def _map(self, framework: Framework) -> Tensors:
        report, into = self.wait(), self._into
        mapped = self._native.call(_core.Staged.map)
        shards: dict[str, list[Any]] = {}
        for index, (name, dtype, shape) in enumerate(mapped.shards()):
            view = _frameworks.make_tensor(framework, name, dtype, shape, mapped.view(index))
            shards.setdefault(name, []).append(view)
        lists = into.names_of_lists() if into else set()
        tensors = {name: v if len(v) > 1 or name in lists else v[0] for name, v in shards.items()}
        return _complete(tensors, mapped, report)

    def _copy(self, framework: Framework) -> Tensors:
        """For a caller that closes this next."""
        self.wait()
        listed = self._native.call(_core.Staged.list)
        tensors = {
            name: _frameworks.make_tensor(framework, name, dtype, shape, None)
            for name, dtype, shape in listed.shards()
        }
        report = self._write(destinations(tensors))
        self._confirm(is_ending=True)
        return _complete(tensors, listed, report)


def _complete(tensors: dict[str, Any], staged: _core.StagedTensors, report: PullReport) -> Tensors:
    result = Tensors(tensors)
    result.update({name: tensors[target] for name, target in staged.aliases().items()})
    result.report = report
    return result
