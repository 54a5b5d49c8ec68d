"""A write through a dict reaches the model, or is refused (CURRENT) and writes nothing (WHOLE)."""

import asyncio
import copy

import numpy as np
import pytest
import torch

import rdmad
from tests.python.helpers import commit, raises, same
from tests.python.models import Fused, Net, computes_as

Invalid = rdmad.InvalidArgumentError


@pytest.fixture(autouse=True)
def _version(client):
    commit(client, Net(1))


def test_copies_in_a_dict_that_nobody_keeps_are_refused(client):
    server = Fused(2)

    def install(**options):
        with client.stage("m", server.state_dict()) as staged:
            staged.install(**options)

    for call in (
        lambda: client.pull("m", server.state_dict()),
        lambda: client.pull("m", into=dict(server.state_dict())),
        lambda: client.pull("m", iter(list(server.state_dict().items()))),
        lambda: client.pull("m", {"mix": torch.ones(3, 5, 8), "shift": server.shift.detach()}),
        lambda: asyncio.run(client.pull_async("m", server.state_dict())),
        lambda: client.subscribe("m", server.state_dict()).wait(10).install(),
        install,
    ):
        with raises(Invalid, "'mix'", "nobody keeps", "the module itself"):
            call()
    with raises(Invalid, "nobody keeps"):
        client.pull("m", {name: t.clone() for name, t in server.state_dict().items()})
    assert computes_as(server, Fused(2))


def test_a_kept_state_dict_of_copies_is_written_with_a_warning(client):
    server = Fused(2)
    state = server.state_dict()
    for _ in range(2):
        with pytest.warns(rdmad.UsageWarning, match="'mix'.*into=module") as warned:
            client.pull("m", state)
        assert warned[0].filename == __file__
    server.load_state_dict(state)
    assert computes_as(server, Net(1))
    state = copy.deepcopy(state)
    with pytest.warns(rdmad.UsageWarning):
        asyncio.run(client.pull_async("m", state))


DICTS = {
    "state dict": lambda model: model.state_dict(),
    "detached": lambda model: {name: p.detach() for name, p in model.named_parameters()},
    "data": lambda model: {name: p.data for name, p in model.named_parameters()},
    "view": lambda model: {"mix": rdmad.Shard(model.mix[:1], (3, 5, 8))},
    "buffer": lambda model: {"shift": model.shift.detach()},
    "kept vars": lambda model: model.state_dict(keep_vars=True),  # Its buffer is replaced.
}


@pytest.mark.parametrize("take", DICTS.values(), ids=DICTS)
def test_memory_that_the_model_has_left_is_refused(client, take):
    server = Net(2)
    into = take(server)
    with client.stage("m", into) as staged:
        server.double().float()
        for call in (
            staged.install,
            lambda: client.pull("m", into),
            lambda: client.verify("m", into),
        ):
            with raises(Invalid, "has since left", "the module itself"):
                call()
        assert computes_as(server, Net(2))
        staged.install(take(server))
    assert client.verify("m", take(server)) == []


@pytest.mark.parametrize("was_used", [False, True])
def test_a_state_dict_does_not_outlive_its_parameters_memory(client, was_used):
    server = Net(2)
    state = server.state_dict()
    if was_used:
        client.pull("m", state)
        other = server.state_dict()  # So the memory is never the dict's alone.
        client.pull("m", state)
        assert other["mix"].is_set_to(state["mix"])
    server.mix.data = server.mix.data.clone()
    with raises(Invalid, "'mix'", "has since left"):
        client.pull("m", state)


def test_memory_that_the_caller_can_reach_is_written(client):
    model = Net(2)  # Its names are those of the buffers below, and prove nothing about them.
    expected, shift = Net(1).shift, model.shift.detach()
    own, flat, array = torch.zeros(7), torch.zeros(14), np.zeros(7, np.float32)
    with torch.inference_mode():
        frozen = torch.zeros(8)
    for make, read in [
        (lambda: own, lambda: own),
        (lambda: flat[::2], lambda: flat[::2]),
        (lambda: rdmad.Shard(flat[7:], (7,)), lambda: flat[7:]),
        (lambda: [rdmad.Shard(own, (7,))], lambda: own),
        (lambda: array, lambda: torch.from_numpy(array)),
        (lambda: torch.from_numpy(array), lambda: torch.from_numpy(array)),
        (lambda: frozen[1:], lambda: frozen[1:].clone()),
        (lambda: shift, lambda: model.shift),
    ]:
        read().zero_()
        client.pull("m", {"shift": make()})
        assert same(read(), expected)

    buffers = {name: torch.zeros_like(t) for name, t in model.state_dict().items()}
    aliases = [buffers["mix"].view(-1), buffers["shift"].numpy()]
    with client.stage("m", buffers) as staged:
        aliases.clear()
        staged.install()
    assert same(buffers, dict(Net(1).state_dict()))


def test_a_model_may_be_offloaded_and_come_back_to_its_memory(client):
    server = Net(2)
    with client.stage("m", server.state_dict()) as staged:
        home, server.mix.data = server.mix.data, server.mix.data.clone()
        server.mix.data = home
        del home
        staged.install()
    assert computes_as(server, Net(1))
