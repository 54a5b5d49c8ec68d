"""A steady step reuses the last one's work, and still notices every change (CURRENT)."""

import asyncio
import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import rdmad
from rdmad import _intake, _memo, _watcher
from tests.python.helpers import commit, raises, same
from tests.python.models import Net, computes_as
from tests.python.test_lost_writes import adapted

Invalid = rdmad.InvalidArgumentError


@pytest.fixture
def walked(monkeypatch):
    """The names that readers have looked up, one by one, since this was last cleared."""
    names, add = [], _intake.Intake.add

    def note(intake, name, value):
        if intake._writing:
            names.append(name)
        add(intake, name, value)

    monkeypatch.setattr(_intake.Intake, "add", note)
    return names


class Loop:
    """A trainer, and a reader that stages each of its steps in one way."""

    def __init__(self, client, walked, into, way, build=Net):
        self._client, self._walked, self._into, self._build = client, walked, into, build
        self._updates = client.subscribe("m", into) if way == "subscribe" else None
        self.step = 10

    def stage(self):
        self.step += 1
        commit(self._client, self._build(self.step), version=self.step)
        return self._updates.wait(10) if self._updates else self._client.stage("m", self._into)

    def install_walks(self, staged):
        self._walked.clear()
        staged.install()
        return bool(self._walked)

    def run(self, steps):
        """Returns, for each step, whether its install walked the tensors."""
        walks = []
        for _ in range(steps):
            with self.stage() as staged:
                walks.append(self.install_walks(staged))
        return walks


def shards_of(model):
    whole = model.state_dict(keep_vars=True)
    halves = [rdmad.Shard(model.mix[i : i + n], (3, 5, 8), (i, 0, 0)) for i, n in ((0, 1), (1, 2))]
    return {**whole, "mix": halves}


FORMS = {
    "module": lambda model: model,
    "compiled": lambda model: nn.ModuleDict({"_orig_mod": model}),
    "state dict": lambda model: model.state_dict(),
    "parameters": lambda model: model.state_dict(keep_vars=True),
    "shards": shards_of,
}
ways = pytest.mark.parametrize("way", ["stage", "subscribe"])
steps_before = pytest.mark.parametrize("earlier", [0, 3])


@ways
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_loop_looks_at_its_destination_once_and_prepares_one_install(client, walked, form, way):
    server = Net(0)
    loop = Loop(client, walked, into := form(server), way)
    assert loop.run(1) == [False]
    for _ in range(6):  # The versions lie in several segments by turns.
        with loop.stage() as staged:
            staged.install()
        assert computes_as(server, Net(loop.step))  # Its forward pass changes nothing that counts.
        server.cache = torch.zeros(2)
        server.train(not server.training)
    assert walked == []
    assert client._memos.of(into).look.shards.installs_prepared() == 1


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_pulls_stop_walking_a_destination_that_comes_again(client, walked, form):
    server, walks = Net(0), []
    into = form(server)
    for step in range(1, 6):
        commit(client, Net(step))
        walked.clear()
        client.pull("m", into) if step < 5 else asyncio.run(client.pull_async("m", into))
        walks.append(bool(walked))
        assert computes_as(server, Net(step))
    assert walks == [True, True, False, False, False]


@pytest.mark.parametrize("take", [nn.Module.state_dict, nn.Module.named_parameters])
def test_a_new_dict_at_each_step_is_walked_before_the_pause(client, walked, take):
    server = Net(0)
    for step in range(1, 5):
        commit(client, Net(step))
        with client.stage("m", take(server)) as staged:
            walked.clear()
            staged.install()
        assert walked == []
        assert same(server.mix, Net(step).mix)


def test_the_callers_own_buffers_are_not_walked_whoever_keeps_the_dict(client, walked):
    own, flat, array = torch.zeros(7), torch.zeros(14), np.zeros(7, np.float32)
    kept = {"shift": torch.zeros(7)}
    for step, (make, written) in enumerate(
        [
            (lambda: kept, lambda: kept["shift"]),
            (lambda: {"shift": own}, lambda: own),
            (lambda: {"shift": rdmad.Shard(flat[::2], (7,))}, lambda: flat[::2]),
            (lambda: {"shift": array}, lambda: torch.from_numpy(array)),
        ]
    ):
        commit(client, Net(step))
        with client.stage("m", make()) as staged:
            walked.clear()
            staged.install()
        assert walked == []
        assert same(written(), Net(step).shift)


def give_other_data(model):
    model.mix.data = model.mix.data.clone()


def replace_parameter(model):
    model.mix = nn.Parameter(model.mix.detach().clone())


def replace_buffer(model):
    model.shift = model.shift.clone()


def replace_submodule(model):
    model.blocks[1][0] = copy.deepcopy(model.blocks[1][0])


def replace_table(model):
    layer = model.blocks[1][0]
    layer._parameters = copy.deepcopy(layer._parameters)


def swap_tensors(model):
    torch.utils.swap_tensors(model.mix, nn.Parameter(model.mix.detach().clone()))


def swap_layers(model):
    model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]


def untie(model):
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())


def reallocate(model):
    storage = model.mix.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0).resize_(
        2 * size
    )  # The same size might get the same address, and be no move.


def restride(model):
    model.mix.data = model.mix.data.view(8, 5, 3).permute(2, 1, 0)


LEAVES = [give_other_data, replace_parameter, replace_buffer, replace_submodule, replace_table]
MOVES = [*LEAVES, swap_tensors, swap_layers, untie, reallocate, restride, nn.Module.share_memory]


@ways
@steps_before
@pytest.mark.parametrize("change", MOVES)
def test_a_module_that_has_moved_is_written_where_it_is(client, walked, change, earlier, way):
    server = Net(0)
    loop = Loop(client, walked, server, way)
    assert not any(loop.run(earlier))
    with loop.stage() as staged:
        change(server)
        assert loop.install_walks(staged)
    assert computes_as(server, Net(loop.step))
    assert loop.run(2) == [False, False]
    assert computes_as(server, Net(loop.step))


def free(model):
    model.mix.untyped_storage().resize_(0)


def shrink(model):
    model.mix.untyped_storage().resize_(0).resize_(3 * 5 * 8 * 4 - 4)


def reshape(model):
    model.mix.data = model.mix.data.view(5, 3, 8)


def retype(model):
    model.shift.data = model.shift.view(torch.int32)


def negate(model):
    model.mix.data = model.mix.data._neg_view()


def broadcast(model):
    model.shift.as_strided_((7,), (0,))


def tie(model):
    model.blocks[1][0].bias = model.blocks[0][0].bias


def add_parameter(model):
    model.blocks[0].gain = nn.Parameter(torch.ones(1))


def save_the_cache(model):
    model._non_persistent_buffers_set.clear()


def partition(model):
    model.mix.ds_shape = model.mix.shape


def flatten(model):
    model.mix._fsdp_flattened = True


FAULTS = {
    free: "has been freed",
    shrink: "has been freed",
    reshape: "differs here",
    retype: "differs here",
    negate: "negated",
    broadcast: "broadcast",
    tie: "the same memory",
    add_parameter: "differs here",
    save_the_cache: "differs here",
    partition: "ZeRO-3",
    flatten: "FSDP1",
}


@ways
@steps_before
@pytest.mark.parametrize("change", FAULTS)
def test_a_module_that_can_no_longer_be_written_is_refused(client, walked, change, earlier, way):
    server = Net(0)
    loop = Loop(client, walked, server, way)
    assert not any(loop.run(earlier))
    before = server.embed.weight.detach().clone()
    with loop.stage() as staged:
        change(server)
        with raises(Invalid, FAULTS[change]):
            staged.install()
    assert same(server.embed.weight, before)  # WHOLE


class Deriving(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.loads.append(None)


@pytest.mark.parametrize("how", ["hook", "class"])
def test_code_that_a_module_gains_for_loading_is_run(client, walked, how):
    server, loads = Net(0), []
    loop = Loop(client, walked, server, "stage")
    assert not any(loop.run(2))
    layer = server.blocks[1][1]
    layer.loads = loads
    with loop.stage() as staged:
        if how == "hook":
            layer.register_load_state_dict_post_hook(lambda *_: loads.append(None))
        else:
            layer.__class__ = Deriving
        staged.install()
    assert loads
    loads.clear()
    assert loop.run(2) == [True, True]
    assert len(loads) >= 2
    assert computes_as(server, Net(loop.step))


@ways
@steps_before
@pytest.mark.parametrize("change", [*LEAVES, swap_tensors])
def test_a_dict_that_its_model_has_left_is_refused(client, walked, change, earlier, way):
    server = Net(0)
    _keepers = list(server.modules())
    if change is not swap_tensors:  # These keep every count of users as it was.
        _keepers += [*server.parameters(), *server.buffers()]
    loop = Loop(client, walked, server.state_dict(), way)
    assert not any(loop.run(earlier))
    before = copy.deepcopy(server)
    with loop.stage() as staged:
        if change is give_other_data:
            _keepers.append(server.mix.data)
        change(server)
        with raises(Invalid, "has since left"):
            staged.install()
    assert computes_as(server, before)


def test_a_later_holder_of_a_dicts_memory_hides_no_loss(client, walked):
    server = Net(0)
    loop = Loop(client, walked, {"mix": server.mix.data}, "subscribe")
    assert not any(loop.run(2))
    _newer = server.mix.data
    assert loop.run(2) == [True, False]
    with loop.stage() as staged:
        give_other_data(server)
        with raises(Invalid, "has since left"):
            staged.install()


def test_a_view_of_a_parameter_that_has_moved_is_refused(client, walked):
    weight = nn.Parameter(torch.zeros(14), requires_grad=False)  # No module has it.
    loop = Loop(client, walked, _into := {"shift": weight[:7]}, "stage")
    assert not any(loop.run(2))
    with loop.stage() as staged:
        _old, weight.data = weight.data, weight.data.clone()
        with raises(Invalid, "has since left"):
            staged.install()


@ways
@steps_before
def test_an_entry_that_is_replaced_is_the_one_written(client, walked, earlier, way):
    into = {"shift": torch.zeros(7), "mix": [rdmad.Shard(torch.zeros(1, 5, 8), (3, 5, 8))]}
    loop = Loop(client, walked, into, way)
    assert not any(loop.run(earlier))
    for change in (
        lambda: into.update(shift=torch.zeros(7)),
        lambda: into["mix"].__setitem__(0, rdmad.Shard(torch.zeros(1, 5, 8), (3, 5, 8))),
        lambda: setattr(into["mix"][0], "tensor", torch.zeros(1, 5, 8)),
    ):
        with loop.stage() as staged:
            change()
            assert loop.install_walks(staged)
        assert same(into["shift"], Net(loop.step).shift)
        assert same(into["mix"][0].tensor, Net(loop.step).mix[:1])
        assert loop.run(1) == [False]
    with loop.stage() as staged:
        into["mix"][0].offset = (1, 0, 0)
        with raises(Invalid, "'mix'", "differs here"):
            staged.install()


def test_an_array_that_has_changed_is_noticed(client, walked):
    array = np.zeros(7, np.float32)
    loop = Loop(client, walked, {"shift": array}, "stage")
    assert not any(loop.run(2))
    with loop.stage() as staged:
        array.flags.writeable = False
        with raises(Invalid, "read-only"):
            staged.install()
    array.flags.writeable = True
    with loop.stage() as staged:
        array.dtype = np.int32
        with raises(Invalid, "differs here"):
            staged.install()


@pytest.mark.parametrize("dropped", ["dict", "tensor"])
def test_copies_that_are_let_go_before_the_install_are_refused(client, dropped):
    _server = Net(0)
    commit(client, Net(1))
    keeper = {"shift": torch.zeros(7)}
    with client.stage("m", keeper if dropped == "dict" else dict(keeper)) as staged:
        del keeper
        with raises(Invalid, "nobody keeps"):
            staged.install()


@pytest.mark.parametrize("form", ["module", "state dict"])
def test_a_layer_that_is_merged_at_a_later_step_is_refused(client, walked, form):
    server, layer = adapted(0)
    loop = Loop(client, walked, FORMS[form](server), "subscribe", lambda step: adapted(step)[0])
    assert not any(loop.run(2))
    with loop.stage() as staged:
        layer.merged_adapters.append("default")
        with raises(Invalid, "unmerge_adapter"):
            staged.install()


def test_a_tied_destination_is_compared_at_every_step(client):
    tied = torch.zeros(4)
    into = {"a": tied, "b": tied}
    with client.subscribe("m", into) as updates:
        for step in range(4):
            commit(client, {name: torch.full((4,), float(step)) for name in into})
            updates.wait(10).install()
        commit(client, {"a": torch.ones(4), "b": torch.zeros(4)})
        with raises(Invalid, "the same memory"):
            updates.wait(10).install()
    assert tied.tolist() == [3] * 4
    assert client._memos.of(into).look.shards.installs_prepared() == 1


def test_a_lazy_clone_keeps_its_values(client, walked):
    server = Net(0)
    loop = Loop(client, walked, server, "stage")
    assert not any(loop.run(2))
    with loop.stage() as staged:
        clone = server.shift._lazy_clone()
        staged.install()
    assert same(server.shift, Net(loop.step).shift)
    assert same(clone, Net(loop.step - 1).shift)


def test_a_torch_without_the_exchange_api_is_watched_too(client, walked, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__")
    server = Net(0)
    loop = Loop(client, walked, server, "stage")
    assert not any(loop.run(2))
    with loop.stage() as staged:
        restride(server)
        assert loop.install_walks(staged)
    assert computes_as(server, Net(loop.step))


def test_memory_that_moves_at_every_step_is_seldom_watched(client, walked, monkeypatch):
    watches, seal = [], _watcher.Watcher.seal
    monkeypatch.setattr(_watcher.Watcher, "seal", lambda *a: watches.append(None) or seal(*a))
    server, earlier = Net(0), []
    loop = Loop(client, walked, server, "subscribe")
    for _ in range(15):
        with loop.stage() as staged:
            earlier.append(server.mix.data)
            give_other_data(server)
            staged.install()
    assert len(watches) == 4
    assert loop.run(1) == [False]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_look_keeps_no_weights_and_few_looks_are_kept(client, form):
    commit(client, Net(1))
    servers = [Net(0) for _ in range(2 * _memo._DESTINATIONS_REMEMBERED)]
    destinations = [form(server) for server in servers]
    for into in destinations:
        with client.stage("m", into) as staged:
            staged.install()
    assert len(client._memos._by_id) == _memo._DESTINATIONS_REMEMBERED
    memory = weakref.ref(servers[-1].mix.untyped_storage())
    del servers, destinations, into
    gc.collect()
    assert memory() is None
    for step in range(2, 12):  # New objects take the addresses of the dead.
        commit(client, Net(step))
        server = Net(0)
        with client.stage("m", form(server)) as staged:
            staged.install()
        assert computes_as(server, Net(step))
