"""What each rank's push stores, and what it sends to other ranks."""

from typing import NamedTuple
from unittest import mock

import rdmad
from rdmad._intake import Intake
from tests.frameworks.trainers.wire import Wire


class Cost(NamedTuple):
    snapshot: int  # Bytes that the rank gave its daemon to store, before any cast.
    wire: int  # Bytes in its collectives.


def measure(push):
    """Calls `push` on this rank."""
    sizes, add_box = [], Intake._add_box

    def count(intake, name, tensor, global_shape, offset, is_owner):
        sizes.append(tensor.nbytes * is_owner)
        add_box(intake, name, tensor, global_shape, offset, is_owner)

    with mock.patch.object(Intake, "_add_box", count), Wire() as wire:
        push()
    return Cost(sum(sizes), wire.bytes)


def push_measured(socket, model, **options):
    with rdmad.connect(socket) as client:
        return measure(lambda: client.push("m", model, version=1, **options).wait_committed())


def bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def assert_shared(costs, whole, *, most=0.34):
    """Between them they store it about once, and none has much more than its share."""
    total = bytes_of(whole)
    assert total <= sum(cost.snapshot for cost in costs) <= 1.05 * total
    assert max(cost.snapshot for cost in costs) <= most * total
