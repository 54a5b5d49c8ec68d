"""Keeping a version from retiring."""

from collections.abc import Callable

from rdmad import _core


class Pin:
    """Keeps a version available to all readers, until the pin or its client is closed.

    `Client.pin` returns it. Use it in a `with` block, or call `close`.
    """

    def __init__(self, native: _core.Pin, release: Callable[[], object]) -> None:
        self.version = native.version()
        self.run = native.run()
        self._release = release

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> "Pin":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the pin, so that the version may be removed to make room for newer ones."""
        self._release()
