"""Pushing from an iterator."""

import weakref

import pytest
import torch
from tqdm import tqdm

import rdmad
from tests.python.helpers import commit, raises, same, stored_bytes


def through_one_buffer(tensors):
    """As a gather does, this writes where torch does not count it."""
    buffer = torch.empty(100)
    for name, tensor in tensors.items():
        buffer.numpy()[: len(tensor)] = tensor.numpy()
        yield name, buffer[: len(tensor)]


def test_each_tensor_is_copied_before_the_next_however_the_layout_changes(client):  # FROZEN
    for sizes in [(8, 8, 3), (8, 8, 3), (8, 8), (8, 8, 50), (8, 9, 50), (4,), (4,)]:
        tensors = {f"w{i}": torch.randn(size) for i, size in enumerate(sizes)}
        commit(client, through_one_buffer(tensors), dtype=torch.float16)
        assert same(client.pull("m"), {name: t.half() for name, t in tensors.items()})


def test_a_generator_is_streamed_though_it_has_a_length(client):
    tensors = {"a": torch.ones(2), "b": torch.zeros(2)}
    commit(client, tqdm(through_one_buffer(tensors), total=2, disable=True))
    assert same(client.pull("m"), tensors)


def test_an_iterator_that_was_used_up_replaces_and_updates_nothing(client):
    parameters = torch.nn.Linear(2, 2).named_parameters()
    commit(client, parameters, keep=1)
    with raises(rdmad.InvalidArgumentError, "used up"):
        commit(client, parameters, keep=1)
    with raises(rdmad.InvalidArgumentError, "used up"):
        client.pull("m", parameters)
    assert client.pull("m", {}, strict=False).version == 1


def test_a_repeated_stream_goes_straight_into_the_daemons_memory(client, daemon):
    def stream():
        yield "w", torch.ones(4)
        loans.append(len(daemon.ctl("status")["leases"]))

    loans = []
    for _ in range(3):
        commit(client, stream())
    assert loans == [0, 1, 1]


def test_no_tensor_is_kept_and_a_reused_address_is_no_tie(client, daemon):
    def stream():
        for i in range(50):
            tensor = torch.ones(4)
            watch = weakref.ref(tensor.untyped_storage())
            addresses.add(tensor.data_ptr())
            yield f"w{i}", tensor
            del tensor
            assert watch() is None

    addresses = set()
    commit(client, stream())
    assert len(addresses) < 50
    assert stored_bytes(daemon) == 50 * 16


def test_ties_are_found_among_tensors_that_stay_alive(client, daemon):
    weight = torch.randn(8)
    for _ in range(2):
        commit(client, ((name, weight.detach()) for name in ("embed", "head")))
        assert stored_bytes(daemon) == weight.nbytes
        assert same(client.pull("m"), {"embed": weight, "head": weight})


@pytest.mark.parametrize("kind", [iter, dict])
def test_an_alias_may_name_a_tensor_that_turns_out_to_be_tied(client, kind):
    weight, aliases = torch.randn(8), {"output": "head", "embed": "head"}
    commit(client, kind([("embed", weight), ("head", weight)]), aliases=aliases)
    assert same(client.pull("m"), dict.fromkeys(["embed", "head", "output"], weight))


def test_a_rank_may_change_its_layout_while_the_others_wait(client):
    for version, size in enumerate([2, 3], start=1):
        options = {"version": version, "world_size": 2}
        other = client.push("m", {"a": torch.ones(1)}, rank=1, **options)
        commit(client, iter([("b", torch.ones(size))]), **options)
        other.wait_committed()
        assert same(client.pull("m"), {"a": torch.ones(1), "b": torch.ones(size)})


@pytest.mark.parametrize("repeated", [False, True])
def test_a_generator_that_raises_aborts_the_version_and_says_why(client, daemon, repeated):
    def stream():
        yield "w", torch.ones(2)
        raise OSError("the gather failed")

    if repeated:
        commit(client, iter([("w", torch.ones(2))]), version=1)
    other = client.push("m", {}, version=2, rank=1, world_size=2)
    with pytest.raises(OSError, match="the gather failed"):
        client.push("m", stream(), version=2, world_size=2)
    with raises(rdmad.AbortedError, "rank 0", "OSError: the gather failed"):
        other.wait_committed()
    assert len(daemon.ctl("ls")["versions"]) == repeated
    assert daemon.ctl("status")["leases"] == []
