"""start_job under torchrun or srun, or with no launcher: every rank takes part."""

import contextlib
import dataclasses
import socket
from collections.abc import Iterator
from pathlib import Path

from rdmad._errors import Error, UnavailableError
from rdmad._job import is_failure
from rdmad._launch import messages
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
        folder=str(place.folder),
        advice=place.advice,
        **dataclasses.asdict(options),
    )
    member = Member(spec, place.launcher)
    try:
        if member.is_first and place.board and place.nodes > 1:
            _start_with_cards(member, place, place.board)
        else:
            while messages.OUTCOME not in member.receive():
                pass
        yield place.folder
    except BaseException as error:
        if is_failure(error):
            member.leave()
        raise
    finally:
        member.finish()


def _start_with_cards(member: Member, place: Place, board: Board) -> None:
    """Passes cards between the supervisor and the board until the start has ended.

    A rank does this so that the supervisor need not import torch.
    """
    first = member.receive()
    others = range(1, place.nodes) if place.node == LEADER else [LEADER]
    passed: dict[int, Message] = {}
    try:
        board.post(place.node, first[messages.CARD])
        while messages.OUTCOME not in member.receive(_BOARD_INTERVAL_SECONDS):
            for node, card in board.read(others).items():
                if passed.get(node) != card:
                    passed[node] = card
                    member.send({messages.NODE: node, messages.CARD: card})
    except Error:
        raise
    except (OSError, RuntimeError) as error:
        if messages.OUTCOME not in member.receive(_CAUSE_SECONDS):
            raise UnavailableError(f"the job's nodes cannot meet in {board}: {error}") from error
    finally:
        board.withdraw(place.node)
