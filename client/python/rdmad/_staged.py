"""A version that is being fetched to this node, or has arrived."""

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

_WINDOW_BYTES = 384 * 2**20  # Three buffers of 128 MiB.


class Staged:
    """A version that is fetched in the background while inference continues.

    The daemon does not reuse the staged memory until this object is closed. Use it in a `with`
    block, or call `close`.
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
        # The iterator behind read(), once it has yielded its last tensor but has not ended.
        self._unended_read: Iterator[object] | None = None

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
        """The version's number. Waits for the fetch to finish."""
        return self.wait().version

    @property
    def run(self) -> str:
        """The label of the version's run. Waits for the fetch to finish."""
        return self.wait().run

    def ready(self) -> bool:
        """Returns whether `install` could start at once. Does not wait."""
        if self._native.busy:
            return self._report is not None
        return self._native.call(_core.Staged.ready)

    def wait(self) -> PullReport:
        """Waits until every wanted byte is on this node and checked. Writes no tensor."""
        if self._report is None:
            self._report = read_report(self._native.call(_core.Staged.report))
            self._on_arrival(self._report)
        return self._report

    def install(self, into: Module | NamedTensors | None = None) -> PullReport:
        """Waits for the fetch, then writes every tensor, or raises an Error and has written none.

        The tensors' addresses are checked at this call, so their memory may have been freed and
        reallocated since `stage`.

        Args:
            into: A module or tensors to write in place of those given to `stage`. The names, their
                order, the dtypes and the boxes must be the same.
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
        """Waits for the fetch, then returns the staged tensors as views of the daemon's memory.

        The daemon does not reuse that memory while any view is alive. The views are copy-on-write,
        so a write to one is private. A name maps to a list if `into` gave it a list, or if it has
        several boxes.

        Args:
            framework: Defaults to torch if it has been imported, and otherwise to NumPy.
        """
        tensors = self._map(_frameworks.choose(framework))
        self._native.call(_core.Staged.mark_installed)
        return tensors

    def read(self, window_bytes: int = _WINDOW_BYTES) -> Iterator[tuple[str, Any]]:
        """Waits for the fetch, then yields each wanted (name, torch tensor) in order, for a loader.

        The version must have been staged with `Wants`. If those name a GPU, the tensors pass
        through a reused window of GPU memory, and the next tensors are copied while the caller uses
        the current ones, on any CUDA stream. A tensor that the caller keeps stays valid, and the
        window then allocates more memory.

        The reader counts as serving the version when the iterator ends, or when a `with` block that
        read every tensor ends without an error.

        Args:
            window_bytes: The window's size. It grows for a tensor larger than a third of this.
        """
        into = self._into
        if not isinstance(into, Wanted):
            raise FailedPreconditionError("only a stage of Wants can be read, until it is closed")
        size_bytes = whole_number("window_bytes", window_bytes, least=1, bits=63)
        for name, dtype, shape in into.shards():  # Fail before the loader writes anything (WHOLE).
            _frameworks.check_for_torch(name, dtype, shape)
        self.wait()
        if into.device is None:
            pairs = self._yield_views(self._native.call(_core.Staged.map))
        else:
            pairs = self._yield_window(self._native.call(_core.Staged.read, size_bytes))
        return self._yield_all(pairs, len(into.shards()))

    def close(self) -> None:
        """Cancels the fetch, or releases the staged memory. Views from `tensors` stay valid."""
        self._native.close()
        self._unended_read = None
        # A leftover reference would look like another owner of the tensors at the next step.
        self._into = None

    wait_async = awaitable(wait)

    def _yield_all(self, pairs: Iterator[tuple[str, Any]], count: int) -> Iterator[tuple[str, Any]]:
        for number, pair in enumerate(pairs, start=1):
            if number == count:  # A loader that counts tensors, as zip() does, stops asking here.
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
        """Makes this reader count as serving the version, after the whole install (CURRENT).

        Args:
            is_ending: The caller closes this object next, so one call to the daemon can report both
                the install and the release.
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
        """Installs every tensor into new memory. The caller must close this object next."""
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
