"""A supervisor's view of the ranks on its node."""

import asyncio
import os
import socket
import struct
from pathlib import Path

from rdmad._launch import messages
from rdmad._launch.messages import Channel, Message

_LAUNCHER_INTERVAL_SECONDS = 0.25


class Ranks:
    """Each rank is working, or has finished and waits for the rest of the job, or has gone.

    Attributes:
        all_arrived: Set once every rank has connected.
        none_working: Set once every rank has finished or gone.
        one_gone, all_gone: A rank has gone when it has failed or its process has ended.
        cards: The latest card of each other node, as the first rank passes them on.
    """

    def __init__(self, expected: int) -> None:
        self.expected = expected
        self.arrived = 0
        self.all_arrived = asyncio.Event()
        self.none_working = asyncio.Event()
        self.one_gone = asyncio.Event()
        self.all_gone = asyncio.Event()
        self.cards: dict[int, Message] = {}
        self._present: list[Channel] = []
        self._working: set[Channel] = set()
        self._launchers: set[tuple[int, str | None]] = set()
        self._card: Message | None = None

    async def listen(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_unix_server(self._serve, sock=listener)

    def post(self, card: Message) -> None:
        """Has this node's card put on the board."""
        self._card = card
        self.tell({messages.CARD: card})

    def tell(self, message: Message) -> None:
        for rank in self._present:
            rank.send(message)

    async def launchers_gone(self) -> None:
        """Ranks outlive a torchrun agent that is killed, but their job is over."""
        await self.all_arrived.wait()
        while not self._launchers or any(_start_time(p) == t for p, t in self._launchers):
            await asyncio.sleep(_LAUNCHER_INTERVAL_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = Channel(reader, writer)
        if peer_uid(writer.get_extra_info("socket")) != os.geteuid():
            rank.close()
            return
        self._arrive(rank)
        while (message := await rank.receive()) and messages.LEAVING not in message:
            if pid := message.get(messages.LAUNCHER):
                self._launchers.add((pid, _start_time(pid)))
            elif messages.CARD in message:
                self.cards[message[messages.NODE]] = message[messages.CARD]
            elif messages.FINISHED in message:
                self._stop_working(rank)
        self._stop_working(rank)
        self._present.remove(rank)
        self.one_gone.set()
        if self._present:
            rank.close()
        else:
            self._last = rank  # It stays open, so the rank waits until nothing is left behind.
            self.all_gone.set()

    def _arrive(self, rank: Channel) -> None:
        self._present.append(rank)
        self._working.add(rank)
        if self._card:
            rank.send({messages.CARD: self._card})
        self.arrived += 1
        if self.arrived == self.expected:
            self._server.close()  # Ranks of a restarted job then start a supervisor of their own.
            self.all_arrived.set()

    def _stop_working(self, rank: Channel) -> None:
        self._working.discard(rank)
        if not self._working:
            self.none_working.set()


def peer_uid(connection: socket.socket) -> int:
    layout = struct.Struct("iII")
    _, uid, _ = layout.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return int(uid)


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None if it has ended, or is hidden from us."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state == b"Z" else fields[18].decode()
