"""A write through a dict reaches the model, or is refused (CURRENT) and writes nothing (WHOLE)."""

import asyncio
import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn

import rdmad
from rdmad import _heap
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
    "view of data": lambda model: {"shift": rdmad.Shard(model.mix.data.view(-1)[:7], (7,))},
    "arrays": lambda model: {name: t.numpy() for name, t in model.state_dict().items()},
    "own buffer": lambda model: {"shift": model.shift},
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


def test_arrays_of_copies_are_refused(client):
    server = Net(2).double()
    with raises(Invalid, "nobody keeps"):
        client.pull("m", {name: t.float().numpy() for name, t in server.state_dict().items()})
    assert computes_as(server.float(), Net(2))


def mapped(seed):
    """Its memory cannot be resized, like that of a model from a safetensors file."""
    model = Net(seed)
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(parameter.detach().numpy().copy())
    return model


@pytest.mark.parametrize(("kind", "was_used"), [("state dict", False), ("data", True)])
def test_mapped_memory_that_the_model_has_left_is_refused(client, kind, was_used):
    server = mapped(2)
    into = DICTS[kind](server)
    if was_used:
        client.verify("m", into)
    server.mix.data = server.mix.data.clone()
    with raises(Invalid, "'mix'", "has since left"):
        client.pull("m", into)
    assert computes_as(server, Net(2))


def test_a_newer_dict_does_not_hide_that_the_model_has_left(client):
    with torch.inference_mode():
        server = Net(2)
        into = DICTS["data"](server)
        client.verify("m", into)
        _newer = server.state_dict()
        server.double().float()
        with raises(Invalid, "has since left"):
            client.pull("m", into)
        assert computes_as(server, Net(2))


@pytest.mark.parametrize("build", [Net, mapped])
def test_a_state_dict_whose_tensors_were_replaced_unseen_gets_the_warning(client, build):
    server = build(2)
    state = server.state_dict()
    server.load_state_dict(Net(3).state_dict(), assign=True)
    with pytest.warns(rdmad.UsageWarning, match="'mix'.*has left"):
        client.pull("m", state)
    server.load_state_dict(state)
    assert computes_as(server, Net(1))


KEEPERS = {
    "optimizer": lambda model: torch.optim.SGD(model.parameters()),
    "layer": lambda model: model.blocks[1][0],
    "block": lambda model: model.blocks[1],
}


@pytest.mark.parametrize("kind", ["state dict", "data", "kept vars"])
@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_a_replaced_submodule_is_refused_whoever_keeps_the_old_one(client, keep, kind):
    server = Net(2)
    _keeper = keep(server)
    with client.subscribe("m", DICTS[kind](server)) as updates:
        server.blocks[1] = copy.deepcopy(server.blocks[1])
        staged = updates.wait(10)
        with raises(Invalid, "'blocks.1.0.weight'", "has since left"):
            staged.install()
        assert computes_as(server, Net(2))
        staged.install(DICTS[kind](server))
    server.shift = Net(1).shift
    assert computes_as(server, Net(1))


def test_a_replaced_model_is_refused_while_its_optimizer_lives(client):
    server = Net(2)
    _optimizer, into = torch.optim.SGD(server.parameters()), DICTS["data"](server)
    client.verify("m", into)
    server = Net(2)
    with raises(Invalid, "has since left"):
        client.pull("m", into)
    assert computes_as(server, Net(2))


def test_a_submodule_may_be_wrapped_or_go_to_another_model(client):
    server, heir = Net(2), Net(3)
    client.verify("m", state := server.state_dict())
    server.blocks[0] = nn.Sequential(server.blocks[0])
    old = server.blocks[1][0]
    server.blocks[1][0] = new = nn.Linear(8, 12)
    new.weight, new.bias = old.weight, old.bias
    client.pull("m", state)
    assert computes_as(server, Net(1))
    del old
    heir.blocks[1], server.blocks[1] = server.blocks[1], nn.Identity()
    client.pull("m", heir.state_dict())
    assert computes_as(heir, Net(1))


def test_new_buffers_at_each_step_stay_the_callers_and_hide_no_later_model(client):
    server = Net(2)
    for _ in range(7):
        buffers = {name: p.detach().clone() for name, p in server.named_parameters()}
        aliases = [buffer.detach() for buffer in buffers.values()]
        client.pull("m", buffers)
        aliases.clear()
        client.pull("m", buffers)
    later = Net(2)
    client.verify("m", into := DICTS["data"](later))
    later.double()
    with raises(Invalid, "has since left", "clone"):
        client.pull("m", into)
    server.load_state_dict(buffers | {"shift": Net(1).shift}, strict=False)
    assert computes_as(server, Net(1))


def test_fruitless_searches_do_not_hide_a_later_models_state_dict(client):
    for _ in range(5):
        buffers = {name: t.clone() for name, t in nn.Linear(3, 5).state_dict().items()}
        commit(client, buffers)
        _aliases = [buffer.detach() for buffer in buffers.values()]
        client.verify("m", buffers)
    server, x = nn.Linear(3, 5), torch.ones(3)
    _optimizer = torch.optim.SGD(server.parameters())
    with client.stage("m", server.state_dict()) as staged:
        server.load_state_dict(nn.Linear(3, 5).state_dict(), assign=True)
        before = server(x)
        with raises(Invalid, "has since left"):
            staged.install()
    assert same(server(x), before)


def test_frozen_objects_hide_no_model(client):
    try:
        for _ in range(2):
            server = Net(2)
            gc.freeze()
            into = dict(server.state_dict())
            client.pull("m", into)
            server.double()
            with raises(Invalid, "has since left"):
                client.pull("m", into)
            with raises(Invalid, "nobody keeps"):
                client.pull("m", {name: t.float() for name, t in server.state_dict().items()})
            assert computes_as(server.float(), Net(1))
            assert not any(found is server for found in gc.get_objects())
    finally:
        gc.unfreeze()


def test_models_may_borrow_and_leave_the_callers_buffers(client):
    server = Net(0)
    pair = [{name: p.detach().clone() for name, p in server.named_parameters()} for _ in range(2)]
    for step in range(2, 7):
        commit(client, trainer := Net(step))
        buffers = pair[step % 2]
        client.pull("m", buffers)
        for name, parameter in server.named_parameters():
            parameter.data = buffers[name]
        server.shift = trainer.shift
        passing = Net(0)
        passing.load_state_dict(buffers, strict=False, assign=True)
        assert client.verify("m", buffers) == []
        assert "mix" not in client.verify("m", passing.state_dict())
        del passing
        assert computes_as(server, trainer)


@pytest.fixture
def searches(monkeypatch):
    made, search = [], _heap.live_modules
    monkeypatch.setattr(_heap, "live_modules", lambda: made.append(None) or search())
    return made


def test_a_model_that_moves_at_each_step_is_searched_for_once(client, searches):
    server = Net(0)
    for step in range(2, 7):
        commit(client, Net(step))
        server.double().float()
        with client.stage("m", server.state_dict()) as staged:
            client.verify("m", server.state_dict())
            staged.install()
        assert computes_as(server, Net(step))
    assert len(searches) == 1


class Lora(nn.Module):
    """Has the names and the merging of a PEFT layer."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(base.in_features, 2, bias=False)
        self.lora_B = nn.Linear(2, base.out_features, bias=False)
        self.merged_adapters = []

    def merge(self, sign=1):
        self.base_layer.weight.data += sign * self.lora_B.weight.data @ self.lora_A.weight.data
        self.merged_adapters = ["default"] if sign > 0 else []

    def forward(self, x):
        return self.base_layer(x) + (0 if self.merged_adapters else self.lora_B(self.lora_A(x)))


def adapted(seed):
    model = Net(seed)
    model.blocks[0][0] = layer = Lora(model.blocks[0][0])
    return model, layer


def adapters_of(model):
    return {name: t for name, t in model.state_dict().items() if "lora_" in name}


def test_a_merged_trainer_may_not_push_its_adapters_with_its_weights(client, searches):
    (trainer, layer), (server, _) = adapted(1), adapted(2)
    for _ in range(3):
        commit(client, trainer.state_dict())
    assert len(searches) == 1
    layer.merge()
    for tensors in (
        trainer.state_dict(),
        trainer.named_parameters(),
        {name: t.bfloat16() for name, t in trainer.state_dict().items()},
    ):
        with raises(Invalid, "'blocks.0.0'", "unmerge_adapter"):
            client.push("m", tensors)
    client.pull("m", server)
    assert computes_as(server, trainer)

    commit(client, adapters_of(trainer))
    state = trainer.state_dict()
    commit(client, {k.replace(".base_layer", ""): state[k] for k in state if "lora_" not in k})
    client.pull("m", plain := Net(2))
    assert computes_as(plain, trainer)


def test_a_merged_trainers_base_weights_are_searched_for_once(client, searches):
    trainer, layer = adapted(1)
    layer.merge()
    for _ in range(3):
        commit(client, {k: t for k, t in trainer.state_dict().items() if "lora_" not in k})
    assert len(searches) == 1


def test_a_merged_reader_is_refused_until_it_is_unmerged(client):
    (trainer, _), (server, layer) = adapted(1), adapted(2)
    commit(client, trainer)
    with client.stage("m", server.state_dict()) as staged:
        layer.merge()
        for call in (
            staged.install,
            lambda: client.pull("m", adapters_of(server)),
            lambda: client.verify("m", server.state_dict()),
        ):
            with raises(Invalid, "'blocks.0.0'", "unmerge_adapter"):
                call()
        assert computes_as(server, adapted(2)[0])
        layer.merge(-1)
        staged.install()
    assert computes_as(server, trainer)


def test_a_merged_weight_may_be_given_new_adapters(client):
    (trainer, old), (server, _) = adapted(1), adapted(2)
    commit(client, trainer.state_dict())
    old.merge()
    trainer.blocks[0][0] = Lora(old.base_layer)
    commit(client, trainer.state_dict())
    client.pull("m", server.state_dict())
    assert computes_as(server, trainer)


class Loralib(nn.Linear):
    """Has the names of loralib's layer, which merges whenever it is not training."""

    def __init__(self):
        super().__init__(8, 12)
        self.lora_A = nn.Parameter(torch.randn(2, 8))
        self.lora_B = nn.Parameter(torch.randn(12, 2))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.lora_B.data @ self.lora_A.data
        self.merged = not mode

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.lora_A.T @ self.lora_B.T)


def with_loralib(seed):
    model = Net(seed)
    model.blocks[0][0] = Loralib()
    return model


@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict], ids=["module", "dict"])
def test_a_merged_loralib_reader_is_refused_until_it_is_unmerged(client, form):
    commit(client, trainer := with_loralib(1))
    server = with_loralib(2).eval()
    for call in (client.pull, client.verify):
        with raises(Invalid, "'blocks.0.0'", "train()"):
            call("m", form(server))
    assert computes_as(server, with_loralib(2))
    client.pull("m", form(server.train()))
    assert computes_as(server.eval(), trainer)


def test_a_merged_loralib_trainer_may_not_push_its_adapters_with_its_weights(client):
    trainer, twin = with_loralib(1).eval(), with_loralib(1).eval()
    state = trainer.state_dict()
    for tensors in (trainer, state, {name: t.bfloat16() for name, t in state.items()}):
        with raises(Invalid, "'blocks.0.0'", "train()"):
            client.push("m", tensors)
    commit(client, adapters_of(trainer))
    commit(client, {name: t for name, t in state.items() if "lora_" not in name})
    client.pull("m", plain := Net(2))
    assert computes_as(plain, trainer)

    commit(client, {name: t.clone() for name, t in trainer.train().state_dict().items()})
    client.pull("m", server := with_loralib(2))
    assert computes_as(server, twin)


def test_a_discarded_twin_does_not_vouch_for_copies_of_merged_weights(client):
    trainer, twin = with_loralib(1).eval(), with_loralib(1)
    with raises(Invalid, "train()"):
        client.push("m", trainer.state_dict())
    gc.disable()
    try:
        twin.cycle = [twin]
        del twin
        with raises(Invalid, "train()"):
            client.push("m", {name: t.bfloat16() for name, t in trainer.state_dict().items()})
    finally:
        gc.enable()


def test_other_modules_may_call_themselves_merged(client):
    server = Net(2)
    server.merged = True
    client.pull("m", server)
    assert computes_as(server, Net(1))
