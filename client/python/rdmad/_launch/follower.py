"""The supervisor of each node but the leader's."""

import asyncio
import secrets

from rdmad._errors import AbortedError, DeadlineExceededError
from rdmad._launch import messages, network
from rdmad._launch.messages import LEADER, Channel, Message, Spec
from rdmad._launch.node import Node
from rdmad._launch.ranks import Ranks
from rdmad._launch.role import Failure, Role
from rdmad._launch.waiting import first_of, until

_RETRY_SECONDS = 1


class Follower(Role):
    def __init__(self, spec: Spec, node: Node, ranks: Ranks) -> None:
        super().__init__(spec, node, ranks)
        self._token = secrets.token_hex(32)
        self._card = {"digest": network.digest(self._token)}
        self._leader: Channel | None = None
        self._leader_ip = self._listening_host = ""
        self._obstacle = f"no word came from it; {spec.advice}"

    async def start(self) -> Failure:
        self._ranks.post(self._card)
        welcome = await first_of(self._meet(), until(lambda: False, self._deadline))
        if not welcome:
            timeout = f"could not join node 0 within {self._spec.timeout:g} s: {self._obstacle}"
            return self._blame(DeadlineExceededError(timeout))
        if messages.OUTCOME in welcome:  # The leader has given up already.
            return await self._with_ranks(welcome[messages.OUTCOME])
        assert self._leader is not None
        failure = await self._with_ranks(await self._attempt(self._join(welcome[messages.WELCOME])))
        self._leader.send({messages.OUTCOME: failure})
        if self._spec.nodes is None:
            return failure
        verdict = await self._leader.receive() or {}
        gone = AbortedError("node 0 left while the daemons were starting; see its output")
        outcome: Failure = verdict.get(messages.OUTCOME, failure or messages.pack(gone))
        return outcome

    async def job_over(self) -> None:
        assert self._leader is not None
        if self._spec.nodes is not None:
            await super().job_over()
            self._leader.send({messages.FINISHED: True})
        await self._leader.receive()  # STOP, or else the leader has gone.

    async def _meet(self) -> Message:
        """Returns the leader's first message.

        After a restart, the board has the card of an earlier leader until the new one replaces it.
        So this starts again whenever the card changes.
        """
        await until(lambda: LEADER in self._ranks.cards)
        while True:
            card = self._ranks.cards[LEADER]
            if answer := await first_of(self._call(card), self._replaced(card)):
                return dict(answer)
            await first_of(asyncio.sleep(_RETRY_SECONDS), self._replaced(card))

    async def _replaced(self, card: Message) -> None:
        await until(lambda: self._ranks.cards[LEADER] != card)

    async def _call(self, card: Message) -> Message | None:
        if "failure" in card:
            return {messages.OUTCOME: card["failure"]} if self._card in card["answers"] else None
        where = network.address_of(card["host"], card["port"])
        advice = "the nodes must reach each other on any TCP port"
        self._obstacle = f"it does not answer at {where}; {advice}"
        try:
            reader, writer = await network.connect(card["host"], card["port"], card["ca"])
        except OSError as error:
            self._obstacle = f"cannot connect to {where} ({error}); {advice}"
            return None
        network.keep_alive(writer)
        self._leader = Channel(reader, writer)
        self._leader_ip = writer.get_extra_info("peername")[0]
        self._listening_host = network.listening_host(card["host"])
        self._leader.send({messages.NODE: self._spec.node, messages.TOKEN: self._token})
        self._obstacle = "its daemon has not started; see its output, or raise timeout="
        return await self._leader.receive()

    async def _join(self, welcome: Message | None) -> None:
        if welcome is None:
            raise AbortedError("the daemon of node 0 did not start")
        self._node.claim_folder()
        self._node.install_certificates(welcome["files"])
        await self._node.start_daemon(
            listen=network.address_of(self._listening_host, 0),
            join=network.address_of(self._leader_ip, welcome["port"]),
        )
