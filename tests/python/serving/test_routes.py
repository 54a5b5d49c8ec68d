"""Whatever a loader does, an update leaves the model as that loader would."""

import concurrent.futures
import dataclasses

import pytest
import torch

import rdmad
from rdmad._serving import plan
from tests.python.helpers import commit, raises
from tests.python.serving.loaders import (
    NEWEST,
    SHAPES,
    Half,
    Joins,
    checkpoint,
    cold,
    holds,
    parameter,
)
from tests.system.helpers import eventually

DOWN = ["down.weight"]


@pytest.mark.parametrize("rank", [0, 1])
def test_plain_copies_need_no_loader_and_only_the_ranks_slices(trainer, updating, rank):
    model, before = Half(rank), Half(rank)
    updater = updating(model)
    for version in (1, 2):
        commit(trainer, checkpoint(version))
        request = dataclasses.replace(NEWEST, version=version)
        eventually(lambda request=request: updater.stage(request, wait=False))
        assert holds(model, before)
        assert updater.install(request).bytes == 2 * (768 + 1024 + 1536 + 600)
        assert holds(model, before := cold(Half(rank), checkpoint(version)))
    assert updater.engine.calls == []


class Converts(Half):
    def load_down_weight(self, whole):
        self.down.data.copy_(whole[:, :32].float().exp())


class ChangesItsInput(Half):
    def load_down_weight(self, whole):
        self.down.data.copy_(whole.mul_(2)[:, 32:])


class ChangesACopy(Half):
    def load_down_weight(self, whole):
        copy = whole[:, :32].clone()
        copy[0].zero_()
        self.down.data.copy_(copy)


class UsesABuffer(Half):
    def load_down_weight(self, whole):
        room = torch.zeros(32, 32, dtype=whole.dtype)
        room[:, :30].copy_(whole[:, :30])
        self.down.data.copy_(room)


class AdjustsAfterwards(Half):
    def load_down_weight(self, whole):
        super().load_down_weight(whole)
        self.down.data[:4].add_(1)


class ClearsAfterwards(Half):
    def load_down_weight(self, whole):
        super().load_down_weight(whole)
        self.down.data[:, :3].zero_()


class Mirrors(Half):
    def __init__(self):
        super().__init__()
        self.mirror = torch.zeros(32, 32)

    def load_down_weight(self, whole):
        super().load_down_weight(whole)
        self.mirror.copy_(self.down).add_(1)


class Rebinds(Half):
    def load_down_weight(self, whole):
        super().load_down_weight(whole)
        self.derived = self.down.t() * 2


class TakesANumber(Half):
    def load_down_weight(self, whole):
        self.down.data.fill_(whole[3, 4].item())


class Interleaves(Half):
    def load_down_weight(self, whole):
        self.down.data.copy_(whole[:, ::2])


@pytest.mark.parametrize(
    "kind",
    [
        *(Joins, Converts, ChangesItsInput, ChangesACopy, UsesABuffer, AdjustsAfterwards),
        *(ClearsAfterwards, Mirrors, Rebinds, TakesANumber, Interleaves),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_loader_gets_only_what_is_no_plain_copy(trainer, updating, kind, mode):
    with mode():
        model = kind()
        updater = updating(model)
        for version in (1, 2):
            commit(trainer, checkpoint(version))
            updater.stage(NEWEST, wait=True)
            assert holds(model, cold(kind(), checkpoint(1)) if version == 2 else kind())
            updater.install(NEWEST)
            assert holds(model, cold(kind(), checkpoint(version)))
    assert updater.engine.calls == [DOWN, DOWN]


class ClearsFirst(Half):
    def load_down_weight(self, whole):
        self.down.data.zero_()
        self.down.data[:, :16].copy_(whole[:, :16])
        self.down.data[:, 16:].copy_(whole[:, 32:48])


class MovesBeforeItCuts(Half):
    def load_down_weight(self, whole):
        self.down.data.copy_(whole.clone().t()[:32])


class Reshapes(Half):
    def load_down_weight(self, whole):
        self.down.data.view(-1).copy_(whole[:16].reshape(-1))


@pytest.mark.parametrize("kind", [ClearsFirst, MovesBeforeItCuts, Reshapes])
def test_a_roundabout_copy_is_still_plain(trainer, updating, kind):
    updater = updating(model := kind())
    commit(trainer, checkpoint(1))
    assert updater.install(NEWEST).bytes == 2 * (768 + 1024 + 1536 + 600)
    assert holds(model, cold(kind(), checkpoint(1)))
    assert updater.engine.calls == []


def test_a_wider_version_is_cast_by_the_loader(trainer, updating):
    updater = updating(model := Half(1))
    commit(trainer, checkpoint(1, torch.float32))
    updater.install(NEWEST)
    assert holds(model, cold(Half(1), checkpoint(1, torch.float32)))
    assert updater.engine.calls == [list(SHAPES)]


class OnThreads(Joins):
    def load_weights(self, weights):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for name, whole in weights:
                given = whole * 1 if name == "down.weight" else whole
                loader = getattr(self, "load_" + name.replace(".", "_"))
                if name == "vocabulary.weight":
                    loader(given)
                else:
                    pool.submit(loader, given).result()


def test_a_rehearsal_writes_nothing_from_a_loaders_threads(trainer, updating):  # WHOLE
    updater = updating(model := OnThreads())
    commit(trainer, checkpoint(1))
    updater.stage(NEWEST, wait=True)
    assert holds(model, Half())
    updater.install(NEWEST)
    assert holds(model, cold(Joins(), checkpoint(1)))


class WantsAll(Joins):
    def load_weights(self, weights):
        weights = dict(weights)
        super().load_weights((name, weights[name]) for name in SHAPES)


def test_a_loader_that_wants_every_name_gets_them(trainer, updating):
    updater = updating(model := WantsAll())
    commit(trainer, checkpoint(1))
    updater.install(NEWEST)
    assert holds(model, cold(Joins(), checkpoint(1)))
    assert updater.engine.calls == [list(SHAPES)]


class Sorts(Half):
    def load_weights(self, weights):
        super().load_weights(sorted(weights, key=lambda pair: pair[0]))


def test_a_loader_that_keeps_all_it_is_given_gets_batches(trainer, updating, monkeypatch):
    monkeypatch.setattr(plan, "_BATCH_BYTES", 9000)
    updater = updating(model := Sorts())
    commit(trainer, checkpoint(1, torch.float32))
    updater.install(NEWEST)
    assert holds(model, cold(Half(), checkpoint(1, torch.float32)))
    assert updater.engine.calls == [list(SHAPES)[:2], list(SHAPES)[2:]]


class Curious(Half):
    def load_weights(self, weights):
        super().load_weights((name, whole) for name, whole in weights if whole.any())


def test_a_loader_that_decides_by_values_is_rehearsed_on_each_versions(trainer, updating):  # WHOLE
    updater = updating(model := Curious(1))
    commit(trainer, checkpoint(1))
    with pytest.warns(rdmad.FallbackWarning, match="fetches whole tensors"):
        assert updater.install(NEWEST).bytes == sum(t.nbytes for t in checkpoint(1).values())
    assert holds(model, cold(Half(1), checkpoint(1)))

    commit(trainer, checkpoint(2) | {"down.weight": torch.zeros(32, 64).bfloat16()})
    with raises(rdmad.InvalidArgumentError, "['down'] unfilled"):
        updater.install(NEWEST)
    assert holds(model, cold(Half(1), checkpoint(1)))


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = self.head = parameter(32, 32)

    def load_weights(self, weights):
        for name, whole in weights:
            getattr(self, name).data.copy_(whole)


@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]])
def test_a_tied_weight_is_filled_once_by_either_name(trainer, updating, names):
    updater, weight = updating(model := Tied()), torch.randn(32, 32).bfloat16()
    commit(trainer, dict.fromkeys(names, weight))
    updater.install(NEWEST)
    assert updater.engine.calls == []
    assert torch.equal(model.head, weight)


class SkipsItsHead(Tied):
    def load_weights(self, weights):
        super().load_weights((name, whole) for name, whole in weights if name != "head")


@pytest.mark.parametrize("kind", [Tied, SkipsItsHead])
def test_tied_weights_that_differ_in_the_version_are_refused(trainer, updating, kind):  # CURRENT
    updater, weight = updating(model := kind()), torch.randn(32, 32).bfloat16()
    commit(trainer, {"embed": weight, "head": weight.clone()})
    updater.install(NEWEST)
    commit(trainer, {"embed": weight + 1, "head": weight + 2})
    with raises(rdmad.InvalidArgumentError, "'embed'", "'head'", "holds as one"):
        updater.install(NEWEST)
    assert torch.equal(model.head, weight)


class Mapped(Half):
    def __init__(self):
        super().__init__()
        self.register_buffer("_places", torch.tensor([-1, 1, -1, 0]))

    def load_experts_weight(self, whole):
        for number, expert in enumerate(whole):
            if (place := self._places[number].item()) >= 0:
                self.experts.data[place] = expert.t()


def test_a_rehearsal_follows_the_engines_own_map(trainer, updating):  # CURRENT
    updater = updating(model := Mapped())
    commit(trainer, checkpoint(1))
    updater.install(NEWEST)
    assert holds(model, cold(Mapped(), checkpoint(1)))


class Pairs(Half):
    """It keeps a tensor until the next has come, even from one call to another."""

    def __init__(self):
        super().__init__()
        self.waiting = {}

    def load_qkv_weight(self, whole):
        self.waiting.setdefault("qkv", whole)

    def load_down_weight(self, whole):
        super().load_qkv_weight(self.waiting.pop("qkv"))
        super().load_down_weight(whole)


def test_a_loader_keeps_nothing_from_a_rehearsal(trainer, updating):
    updater = updating(model := Pairs())
    commit(trainer, {"qkv.weight": checkpoint(1)["qkv.weight"]})
    with raises(rdmad.InvalidArgumentError, "unfilled"):
        updater.install(NEWEST)
    assert model.waiting == {}


def test_a_parameter_that_has_moved_is_found_again(trainer, updating):  # CURRENT
    updater = updating(model := Half())
    for version in (1, 2):
        commit(trainer, checkpoint(version))
        updater.stage(NEWEST, wait=True)
        model.down = parameter(32, 32)
        updater.install(NEWEST)
        assert holds(model, cold(Half(), checkpoint(version)))
