"""The supervisor of the node that hosts the catalog. It decides when the job starts and ends."""

import asyncio
import dataclasses
import time

from rdmad._errors import AbortedError, DeadlineExceededError
from rdmad._launch import messages, network
from rdmad._launch.messages import Channel, Message, Spec
from rdmad._launch.node import CA, Node
from rdmad._launch.ranks import Ranks
from rdmad._launch.role import Failure, Role
from rdmad._launch.waiting import first_of, until

_ADMISSION_SECONDS = 60  # For a caller to show a token whose hash is on the board.
_REPORT_GRACE_SECONDS = 2  # A follower's own timeout names a cause, so the leader's waits for it.
_READING_SECONDS = 2  # For followers to read a card before it is withdrawn.
_FOLLOWERS_STOP_SECONDS = 30
_MOST_NODES_NAMED = 8


@dataclasses.dataclass
class _Follower:
    channel: Channel
    has_reported: bool = False
    failure: Failure = None
    is_working: bool = True
    is_connected: bool = True


class Leader(Role):
    def __init__(self, spec: Spec, node: Node, ranks: Ranks) -> None:
        super().__init__(spec, node, ranks)
        self._followers: dict[int, _Follower] = {}
        self._welcome: Message | None = None  # Stays None if the daemon fails to start.
        self._daemon_settled = asyncio.Event()
        self._changed = asyncio.Event()
        self._server: asyncio.Server | None = None

    async def start(self) -> Failure:
        failure = await self._attempt(self._open())
        self._daemon_settled.set()
        failure = await self._with_ranks(failure)
        if self._spec.nodes is None:
            return failure
        # Even after a failure this waits for every node, so that each hears of the cause.
        if self._server is None:
            await self._post_failure(failure, followers=self._spec.nodes - 1)
            return failure
        await until(lambda: not self._silent(), self._deadline + _REPORT_GRACE_SECONDS)
        self._server.close()
        reported = (follower.failure for follower in self._followers.values() if follower.failure)
        failure = failure or next(reported, None) or self._timeout()
        for follower in self._followers.values():
            follower.channel.send({messages.OUTCOME: failure})
        return failure

    async def job_over(self) -> None:
        await super().job_over()
        while self._spec.nodes and any(f.is_working for f in self._followers.values()):
            await self._changed.wait()
            self._changed.clear()

    async def close(self) -> None:
        """Followers stop first, so that none of them logs the loss of the catalog."""
        if self._server:
            self._server.close()
        followers = list(self._followers.values())
        if self._spec.nodes and any(follower.is_working for follower in followers):
            return  # This node has failed. The others find that out when their connections close.
        for follower in followers:
            follower.channel.send({messages.STOP: True})
        deadline = time.monotonic() + _FOLLOWERS_STOP_SECONDS
        await until(lambda: not any(follower.is_connected for follower in followers), deadline)

    async def _open(self) -> None:
        self._node.claim_folder()
        files = self._node.make_certificates()
        self._node.install_certificates(files)
        settings = self._spec.settings
        host = network.host_of(settings.get("advertise", self._spec.host))
        listen = settings.get("listen", network.address_of(network.listening_host(host), 0))
        listener = network.listen(network.host_of(listen))
        context = network.server_context(self._node.folder)
        self._server = await asyncio.start_server(self._serve, sock=listener, ssl=context)
        self._ranks.post({"host": host, "port": listener.getsockname()[1], "ca": files[CA]})
        address = await self._node.start_daemon(listen=listen)
        self._welcome = {"port": int(address.rpartition(":")[2]), "files": files}

    async def _post_failure(self, failure: Failure, followers: int) -> None:
        """Uses the board, for a failure that has left this node with no port or no certificate.

        The card repeats the followers' own, which shows them that it is not an earlier attempt's.
        """
        cards = self._ranks.cards
        answered: list[Message] = []
        while len(answered) < followers and time.monotonic() < self._deadline:
            if answered != list(cards.values()):
                answered = list(cards.values())
                self._ranks.post({"failure": failure, "answers": answered})
            await asyncio.sleep(_READING_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        network.keep_alive(writer)
        node = await first_of(self._admit(channel), asyncio.sleep(_ADMISSION_SECONDS))
        if node is None:
            channel.close()
            return
        follower = self._followers[node] = _Follower(channel)
        await self._daemon_settled.wait()
        channel.send({messages.WELCOME: self._welcome})
        while message := await channel.receive():
            if messages.OUTCOME in message:
                follower.has_reported, follower.failure = True, message[messages.OUTCOME]
            elif messages.FINISHED in message:
                follower.is_working = False
                self._changed.set()
        gone = AbortedError(f"node {node} left while the daemons were starting; see its output")
        follower.failure = follower.failure or messages.pack(gone)
        follower.has_reported, follower.is_working, follower.is_connected = True, False, False
        self._changed.set()
        channel.close()

    async def _admit(self, channel: Channel) -> int | None:
        """Returns the caller's node once the board has the hash of the caller's token."""
        hello = await channel.receive() or {}
        node, token = hello.get(messages.NODE), hello.get(messages.TOKEN)
        if not (isinstance(node, int) and isinstance(token, str)):
            return None
        # After a restart, the board has the node's earlier card until the new one replaces it.
        card = {"digest": network.digest(token)}
        await until(lambda: self._ranks.cards.get(node) == card)
        return node

    def _silent(self) -> list[int]:
        reported = {node for node, follower in self._followers.items() if follower.has_reported}
        return [node for node in range(1, self._spec.nodes or 0) if node not in reported]

    def _timeout(self) -> Failure:
        if not (silent := self._silent()):
            return None
        named = ", ".join(map(str, silent[:_MOST_NODES_NAMED]))
        more = " and more" if len(silent) > _MOST_NODES_NAMED else ""
        return messages.pack(
            DeadlineExceededError(
                f"of the job's {self._spec.nodes} nodes, number {named}{more} did not join within "
                f"{self._spec.timeout:g} s; {self._spec.advice}"
            )
        )
