"""start_job under torchrun or srun, or with no launcher: every rank takes part."""

import contextlib
import dataclasses
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from rdmad._errors import Error, UnavailableError
from rdmad._job import is_failure
from rdmad._launch import folders, messages
from rdmad._launch.boards import Board
from rdmad._launch.launchers import Place, find_place
from rdmad._launch.member import Member
from rdmad._launch.messages import LEADER, Message, Spec
from rdmad._launch.options import Options

_BOARD_INTERVAL_SECONDS = 0.1
_CAUSE_SECONDS = 2  # How long to wait for the cause, if the board goes because its node has failed.


@contextlib.contextmanager
def run(options: Options) -> Iterator[Path]:
    """Yields this node's folder once all the daemons are ready."""
    place = find_place(options.timeout)
    spec = Spec(
        node=place.node,
        name=f"{socket.gethostname()}-{place.node}",
        nodes=place.nodes,
        ranks=place.ranks,
        host=place.host,
        # A restarted job gets another folder, since the last attempt may still be clearing its own.
        folder=str(folders.folder_for(secrets.token_hex())),
        advice=place.advice,
        **dataclasses.asdict(options),
    )
    member = Member(spec, place.meeting_point, place.launcher)
    try:
        if member.is_first and place.board and place.nodes > 1:
            outcome = _start_with_cards(member, place, place.board)
        else:
            while messages.OUTCOME not in (outcome := member.receive()):
                pass
        yield Path(outcome[messages.FOLDER])
    except BaseException as error:
        if is_failure(error):
            member.leave()
        raise
    finally:
        member.finish()


def _start_with_cards(member: Member, place: Place, board: Board) -> Message:
    """Passes cards between the supervisor and the board until the outcome comes, and returns that.

    A rank does this so that the supervisor need not import torch.
    """
    others = range(1, place.nodes) if place.node == LEADER else [LEADER]
    passed: dict[int, Message] = {}
    try:
        board.open()
        while messages.OUTCOME not in (message := member.receive(_BOARD_INTERVAL_SECONDS)):
            if messages.CARD in message:
                board.post(place.node, message[messages.CARD])
            for node, card in board.read(others).items():
                if passed.get(node) != card:
                    passed[node] = card
                    member.send({messages.NODE: node, messages.CARD: card})
    except Error:
        raise
    except (OSError, RuntimeError) as error:
        if messages.OUTCOME not in (message := member.receive(_CAUSE_SECONDS)):
            raise UnavailableError(f"the job's nodes cannot meet in {board}: {error}") from error
    finally:
        board.withdraw(place.node)
    return message
