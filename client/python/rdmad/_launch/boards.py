"""Where the nodes of a torchrun or Slurm job post their cards."""

import contextlib
import datetime
import json
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from rdmad._errors import FailedPreconditionError
from rdmad._launch.messages import Message

FOLDER_VARIABLE = "RDMAD_JOB_DIR"

_LONGEST_TIMEOUT_SECONDS = 86400  # torch takes no infinite one.

# The stores that this process serves. They stay, since init_process_group shares their port.
hosted_stores: list[Any] = []


class Board(Protocol):
    """Its calls raise OSError or RuntimeError if it cannot be reached."""

    def open(self) -> None: ...

    def post(self, node: int, card: Message) -> None: ...

    def read(self, nodes: Iterable[int]) -> dict[int, Message]:
        """The cards that those nodes have posted so far."""

    def withdraw(self, node: int) -> None:
        """Tidies up after the start. It never raises."""


class StoreBoard:
    """torchrun's key-value store, which is there with or without a process group."""

    def __init__(self, host: str, port: int, prefix: str, timeout: float) -> None:
        self._address = (host, port)
        self._prefix = prefix
        self._timeout = datetime.timedelta(seconds=min(timeout, _LONGEST_TIMEOUT_SECONDS))
        self._store: Any = None

    def __str__(self) -> str:
        return "torchrun's store at {}:{}".format(*self._address)

    def host(self) -> None:
        """Serves the store, as rank 0 must where torchrun's agent does not."""
        hosted_stores.append(self._connect(is_master=True))

    def open(self) -> None:
        self._store = self._connect(is_master=False)

    def post(self, node: int, card: Message) -> None:
        self._store.set(f"{self._prefix}/{node}", json.dumps(card))

    def read(self, nodes: Iterable[int]) -> dict[int, Message]:
        keys = {node: f"{self._prefix}/{node}" for node in nodes}
        posted = {node: key for node, key in keys.items() if self._store.check([key])}
        return {node: json.loads(self._store.get(key)) for node, key in posted.items()}

    def withdraw(self, node: int) -> None:
        self._store = None

    def _connect(self, is_master: bool) -> Any:
        from torch.distributed import TCPStore

        return TCPStore(
            *self._address,
            is_master=is_master,
            timeout=self._timeout,
            wait_for_workers=False,
            multi_tenant=True,
        )


class FolderBoard:
    """A folder on a file system that the nodes share. Only the job's user can write to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return f"the folder {str(self._folder)!r} ({FOLDER_VARIABLE} chooses its parent)"

    def open(self) -> None:
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir(mode=0o700)
        found = self._folder.lstat()
        if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise FailedPreconditionError(
                f"other users can write to {str(self._folder)!r}, and so could join this job; "
                f"remove it, or set {FOLDER_VARIABLE} to a shared folder that keeps permissions"
            )

    def post(self, node: int, card: Message) -> None:
        draft = self._folder / f"{node}.draft"
        draft.write_text(json.dumps(card))
        draft.replace(self._folder / str(node))

    def read(self, nodes: Iterable[int]) -> dict[int, Message]:
        cards = {}
        # NFS remembers for up to a minute that a file was missing. Listing the folder asks again.
        posted = {path.name for path in self._folder.iterdir()}
        for node in nodes:
            if str(node) in posted:
                with contextlib.suppress(FileNotFoundError):  # It was just withdrawn.
                    cards[node] = json.loads((self._folder / str(node)).read_text())
        return cards

    def withdraw(self, node: int) -> None:
        with contextlib.suppress(OSError):
            (self._folder / str(node)).unlink(missing_ok=True)
            self._folder.rmdir()  # This succeeds for the last node.
