"""Modules as arguments, in one process. Each call leaves the right weights or fails (CURRENT)."""

import asyncio
import io
import types
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._pytree import tree_map_only

import rdmad
from tests.python.helpers import commit, commit_ranks, raises, same
from tests.python.models import Fused, Net, computes_as, output, with_float8
from tests.python.ranks import Ranks

Invalid = rdmad.InvalidArgumentError


def compiled(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the compiler's own imports.
        return torch.compile(model, backend="eager")


def by_block(wrap, model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = wrap(block)
    return model


KINDS = {
    "plain": Net,
    "compiled": lambda seed: compiled(Net(seed)),
    "compiled by block": lambda seed: by_block(compiled, Net(seed)),
    "checkpointed": lambda seed: by_block(checkpoint_wrapper, Net(seed)),
    "copying hooks": Fused,
    "all at once": lambda seed: compiled(by_block(checkpoint_wrapper, Fused(seed))),
}


@pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)
def test_a_module_goes_by_the_plain_models_names(client, build):
    commit(client, build(1))
    assert same(dict(client.pull("m")), dict(Net(1).state_dict()))
    assert client.describe("m").aliases == {"head.weight": "embed.weight"}
    server = build(2)
    assert not computes_as(server, Net(1))
    assert "shift" in client.verify("m", server)
    client.pull("m", server)
    assert computes_as(server, Net(1))
    assert client.verify("m", server) == []


@pytest.mark.parametrize("build", [Net, Fused])
def test_each_install_finds_where_the_module_now_is(client, build):
    server = build(0)
    with client.subscribe("m", server) as updates:
        for step in (1, 2):
            commit(client, Net(step))
            staged = updates.wait(10)
            server.double().float()
            staged.install()
            assert computes_as(server, Net(step))


def test_the_awaitable_forms_take_modules(client):
    servers = Fused(0), Net(0)

    async def sync():
        await client.push_async("m", Net(1))
        await client.pull_async("m", servers[0], version=1)
        with client.stage("m", Net(0)) as staged:
            await staged.install_async(servers[1])
        return await client.verify_async("m", servers[0])

    assert asyncio.run(sync()) == []
    assert all(computes_as(server, Net(1)) for server in servers)


def test_autocast_does_not_keep_casts_of_the_old_weights(client):
    commit(client, trainer := Net(1))
    server = Net(2)
    with torch.autocast("cpu"):
        output(server)
        client.pull("m", server)
        assert same(output(server), output(trainer))


def fail(*_):
    raise KeyError("no such layer")


def test_load_hooks_that_fail_or_are_absent_leave_the_old_weights(client):  # WHOLE
    commit(client, Net(1))
    failing, lacking, dropping = Fused(2), Fused(2), Net(2)
    failing.head.register_load_state_dict_pre_hook(fail)
    lacking.undo.remove()
    dropping.register_state_dict_post_hook(
        lambda _, state, *__: state.update(shift=-state["shift"])
    )
    for server, cause in [(failing, "no such layer"), (lacking, "mix"), (dropping, "'shift'")]:
        with raises(Invalid, "keeps its old weights", cause):
            client.pull("m", server)
        assert computes_as(server, Net(2))


def test_a_copy_that_the_version_lacks_keeps_its_values(client):
    state, expected = Net(1).state_dict(), Net(1)
    del state["mix"]
    expected.mix = Net(2).mix
    commit(client, state)
    assert client.pull("m", server := Fused(2), strict=False).missing == ["mix"]
    assert computes_as(server, expected)


def test_a_tie_is_one_destination_though_a_hook_copies_each_name(client):
    commit(client, Net(1))
    server = Net(2)
    server.register_state_dict_post_hook(
        lambda _, state, *__: state.update({name: t.clone() for name, t in state.items()})
    )
    assert client.pull("m", server).bytes == client.pull("m", Net(2)).bytes
    assert computes_as(server, Net(1))


def test_a_hook_after_loading_derives_its_state_again(client):
    commit(client, Net(1))
    server = Net(2)
    server.register_load_state_dict_post_hook(lambda m, _: setattr(m, "cache", m.shift.sum()))
    client.pull("m", server)
    assert server.cache == Net(1).shift.sum()


class Derived(Net):
    """Computes with a tensor that it derives from a weight."""

    def __init__(self, seed):
        super().__init__(seed)
        self.derive()

    def derive(self):
        self.gain = self.mix.detach().sum((0, 1))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)) * self.gain) + self.shift


class DerivesInEachLoad(Derived):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.derive()


class DerivesAfterLoad(Derived):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.derive()


@pytest.mark.parametrize("wrap", [lambda m: m, compiled, checkpoint_wrapper, nn.Sequential])
@pytest.mark.parametrize("build", [DerivesInEachLoad, DerivesAfterLoad])
def test_an_overridden_loader_derives_its_state_again(client, build, wrap):
    commit(client, wrap(build(1)))
    client.pull("m", server := wrap(build(2)))
    assert computes_as(server, Net(1))
    assert client.verify("m", server) == []


def test_a_loader_that_changes_what_it_is_given_leaves_the_old_weights(client):  # WHOLE
    class Converting(Net):
        def load_state_dict(self, state):
            super().load_state_dict(state | {"shift": state["shift"] + 1})

    commit(client, Net(1))
    with raises(Invalid, "keeps its old weights", "'shift'"):
        client.pull("m", server := Converting(2))
    assert computes_as(server, Net(2))


class Stored(nn.Module):
    """Holds its weight plus an offset, in any dtype, and loads only the first `taken` values."""

    def __init__(self, dtype, given, offset, key, taken):
        super().__init__()
        self.w = nn.Parameter(torch.ones(8, dtype=dtype) + offset)
        self.coarse = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
        self.given, self.offset, self.key, self.taken = given, offset, key, taken

    def _save_to_state_dict(self, state, *_):
        state[self.key] = self().to(self.given)

    def _load_from_state_dict(self, state, *_):
        self.w[: self.taken] = state[self.key][: self.taken] + self.offset

    def forward(self):
        return self.w.detach() - self.offset


@pytest.mark.parametrize("key", ["w", "renamed"])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_small_update_that_is_dropped_is_not_taken_for_rounding(
    client, dtype, given, offset, key
):  # CURRENT
    new = torch.linspace(1.008, 1.015, 8).to(given)
    commit(client, {key: new})
    for taken in (0, 4):
        with raises(Invalid, "keeps its old weights", repr(key)):
            client.pull("m", server := Stored(dtype, given, offset, key, taken))
        assert same(server(), torch.ones(8, dtype=dtype))
    server = Stored(dtype, given, offset, key, taken=8)
    for _ in range(2):  # The second changes nothing.
        client.pull("m", server)
        assert same(server(), (new + offset).to(dtype) - offset)


def test_a_loader_may_not_change_a_weight_even_a_little(client):  # CURRENT
    class Decaying(nn.Linear):
        def _load_from_state_dict(self, *_):
            self.weight *= 0.99

    commit(client, nn.Linear(8, 8).bfloat16())
    server, x = Decaying(8, 8).bfloat16(), torch.ones(8).bfloat16()
    before = server(x)
    with raises(Invalid, "keeps its old weights", "'weight'"):
        client.pull("m", server)
    assert same(server(x), before)


def test_torchs_own_loaders_are_not_called(client):
    trainer, server = (nn.Sequential(Net(seed), nn.BatchNorm1d(7)).eval() for seed in (1, 2))
    server.register_load_state_dict_pre_hook(fail)
    commit(client, trainer)
    client.pull("m", compiled(server))
    assert computes_as(server, trainer)


def test_modules_without_their_values_are_refused_by_name(client):
    commit(client, Net(1))
    partitioned, offloaded, merged = Net(2), Net(2), Net(2)
    partitioned.mix.ds_shape, partitioned.mix.data = partitioned.mix.shape, torch.empty(0)
    offloaded.mix = nn.Parameter(offloaded.mix.to("meta"))
    merged.head.merged_adapters = ["default"]
    for model, phrases in [
        (partitioned, ("'mix'", "ZeRO-3")),
        (offloaded, ("'mix'", "meta")),
        (merged, ("'head'", "unmerge_adapter")),
    ]:
        for call in (client.push, client.pull, client.verify):
            with raises(Invalid, *phrases):
                call("m", model)
        assert same(model.shift, Net(2).shift)  # WHOLE
    assert [entry.version for entry in client.versions("m")] == [1]


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state.clone() if torch.is_tensor(self.state) else self.state

    def set_extra_state(self, state):
        self.state = state


def blob(size, value=0):
    return torch.full((size,), value, dtype=torch.uint8)


@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict], ids=["module", "dict"])
def test_extra_state_does_not_stand_in_the_way(client, form):
    pairs = [(None, None), (io.BytesIO(b"x"),) * 2, (blob(5), blob(0)), (blob(5), blob(5))]
    for sent, held in pairs:
        trainer, server = Stateful(sent), Stateful(held)
        commit(client, form(trainer))
        client.pull("m", form(server))
        assert same(server(torch.ones(2)), trainer(torch.ones(2)))
        assert client.verify("m", form(server)) == []


def test_a_module_is_given_the_lowest_ranks_extra_state(client):
    commit_ranks(client, [{"_extra_state": blob(3, rank + 1)} for rank in range(2)])
    client.pull("m", server := Stateful(blob(3)), strict=False)
    assert same(server.state, blob(3, 1))


class Scaled(Net):
    """Computes with its extra state."""

    def __init__(self, seed):
        super().__init__(seed)
        self.state = {"scale": torch.randn(7), "more": [None, (seed, seed / 3, seed > 1), b"x"]}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def forward(self, tokens):
        return super().forward(tokens) * self.state["scale"] + sum(self.state["more"][1])


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict], ids=["module", "dict"])
def test_tensors_and_numbers_inside_extra_state_are_carried(client, form, is_hooked):  # CURRENT
    trainer, server = nn.Sequential(Scaled(1)), nn.Sequential(Scaled(2))
    if is_hooked:
        server.register_state_dict_post_hook(lambda *_: None)
    commit(client, form(trainer))
    assert {"0._extra_state.scale", "0._extra_state.more.1.0"} < set(client.verify("m", server))
    with raises(Invalid, "'0._extra_state'", "the module itself"):
        client.pull("m", server.state_dict())
    client.pull("m", server)
    assert computes_as(server, trainer)
    assert repr(server[0].state) == repr(trainer[0].state)
    assert client.verify("m", server) == []


@pytest.mark.parametrize("setter", [fail, lambda _: None], ids=["fails", "drops"])
def test_extra_state_that_is_not_taken_leaves_the_old_weights(client, setter):  # WHOLE
    commit(client, Scaled(1))
    server = Scaled(2)
    server.set_extra_state = setter
    with raises(Invalid, "keeps its old weights"):
        client.pull("m", server)
    assert computes_as(server, Scaled(2))


def test_extra_state_that_cannot_be_carried_is_refused_by_name(client):  # CURRENT
    one = torch.ones(1)
    for state in ({"a": types.SimpleNamespace(scale=one)}, {"a": [one], "a.0": one + 1}):
        for call in (client.push, client.pull, client.verify):
            with raises(Invalid, "'_extra_state.a", "get_extra_state"):
                call("m", Stateful(state))


def pull_into_cast_buffers(socket):
    warnings.simplefilter("ignore")  # FSDP1 has only one rank to shard over.
    precision = fsdp.MixedPrecision(buffer_dtype=torch.bfloat16)
    server, expected = Net(2), Net(1)
    expected.shift = expected.shift.bfloat16()
    server = fsdp.FullyShardedDataParallel(
        server, device_id=torch.device("cpu"), mixed_precision=precision
    )
    output(server)  # This casts the buffers.
    copies, to = [], torch.Tensor.to
    spy = mock.patch.object(
        torch.Tensor, "to", lambda *a, **k: copies.append(k.get("copy")) or to(*a, **k)
    )
    with rdmad.connect(socket) as client, spy:
        client.pull("m", server)
    assert computes_as(server, expected)
    assert not any(copies)


def test_buffers_that_fsdp1_has_cast_need_no_copy_of_the_old_weights(client, daemon, tmp_path):
    commit(client, Net(1))
    with Ranks(1, tmp_path / "store") as ranks:
        ranks.run(pull_into_cast_buffers, daemon.socket)


def test_float8_training_weights_are_their_plain_values(client):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(16, 16))

    trainer, server, x = with_float8(build(1)), with_float8(build(2)), torch.ones(16, 16)
    commit(client, trainer.state_dict())
    assert same(dict(client.pull("m")), dict(build(1).state_dict()))
    server[0].weight._precomputed_scale = torch.tensor(3.0)
    client.pull("m", server)
    assert server[0].weight._precomputed_scale is None
    assert same(server(x), trainer(x))


class Doubled(torch.Tensor):
    """Looks like a transparent wrapper, but stands for twice what it holds."""

    def __new__(cls, held):
        return torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=torch.float32)

    def __init__(self, held):
        self.held = held

    def __tensor_flatten__(self):
        return ["held"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(*tree_map_only(cls, lambda t: 2.0 * t.held, args), **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_a_subclass_that_stands_for_other_values_is_refused(client, dtype):
    with raises(Invalid, "'w'", "Doubled", "dequantise"):
        client.push("m", {"w": Doubled(torch.ones(2, dtype=dtype))})
