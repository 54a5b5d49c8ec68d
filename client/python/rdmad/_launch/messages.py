"""What ranks and supervisors send each other: one JSON object on each line."""

import asyncio
import dataclasses
import json
from typing import Any

from rdmad import _errors

Message = dict[str, Any]

LEADER = 0  # The number of the node that hosts the catalog.

# The fields of a message, of which it has one unless a comment says otherwise.
CARD = "card"  # A supervisor's own card, to post. Or another's, with NODE.
NODE = "node"
OUTCOME = "outcome"  # The start has ended: None if all is well, or else what `pack` returns.
FOLDER = "folder"  # With OUTCOME, for the ranks: where the daemon's socket is.
LAUNCHER = "launcher"  # A rank's first message: the pid of its launcher, or None.
FINISHED = "finished"  # The sender's work is done. Its connection closes when the job's is.
LEAVING = "leaving"  # The sender has failed, and waits for nobody.
TOKEN = "token"  # A follower's first message, with NODE.
WELCOME = "welcome"  # The leader's answer: its daemon's port and the job's certificates, or None.
STOP = "stop"  # The job is over.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """All that a supervisor needs to know as it starts."""

    node: int
    name: str  # The daemon's --node-name.
    nodes: int | None  # How many the job has, or None if they come and go, as under Ray.
    ranks: int  # How many processes on this node call start_job.
    host: str  # Where followers can reach the leader. Only the leader uses it.
    folder: str
    settings: dict[str, str]
    variables: dict[str, str]  # RDMAD_* variables for the daemon.
    timeout: float
    advice: str = ""  # What to check if the nodes do not find each other.


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def pack(error: _errors.Error, place: str = "") -> list[str]:
    return [type(error).__name__, f"{place}: {error}" if place else str(error)]


def unpack(packed: list[str]) -> _errors.Error:
    kinds = {kind.__name__: kind for kind in _errors.Error.__subclasses__()}
    return kinds.get(packed[0], _errors.Error)(packed[1])


class Channel:
    """A supervisor's end of a connection. A broken connection counts as a closed one."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self) -> Message | None:
        """Returns None once the other end has closed, or if it sends anything but a message."""
        try:
            message = json.loads(await self._reader.readline())
        except (OSError, ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None

    def close(self) -> None:
        self._writer.close()
