"""Our side of the vLLM and SGLang adapters, on a small loader of our own. It is neither of them."""

import contextlib
import gc
import os
import random
import sys

import pytest
import torch

import rdmad
import rdmad.sglang
from rdmad._serving import boxes
from rdmad._serving.engine import Engine
from rdmad._serving.request import Request
from rdmad._serving.updater import Updater
from tests.python.helpers import commit, raises, run_script, same
from tests.python.models import Net, computes_as
from tests.python.ranks import Ranks
from tests.system.helpers import eventually

SHAPES = {"qkv": (12, 8), "down": (8, 16), "experts": (4, 6, 8), "norm": (8,)}


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


class Half(torch.nn.Module):
    """One of two tensor-parallel ranks."""

    def __init__(self, rank):
        super().__init__()
        self.rank = rank
        for name, shape in {
            "qkv": (6, 8),
            "down": (8, 8),
            "experts": (2, 8, 6),
            "norm": (10,),
        }.items():
            self.register_parameter(name, torch.nn.Parameter(torch.full(shape, -1.0).bfloat16()))

    def load_weights(self, weights):
        for name, whole in weights:
            if name == "qkv":
                parts = [part.chunk(2)[self.rank] for part in whole.split(4)]
                self.qkv.data.copy_(torch.cat(parts))
            elif name == "down":
                self.down.data.copy_(whole.narrow(1, 8 * self.rank, 8).to(torch.bfloat16))
            elif name == "experts":
                for local, expert in enumerate(whole.unbind()[2 * self.rank :][:2]):
                    self.experts.data[local] = expert.t()
            elif name == "norm":
                self.norm.data[:8].copy_(whole)
                self.norm.data[8:].fill_(0)


class Curious(Half):
    def load_weights(self, weights):
        super().load_weights((name, whole) for name, whole in weights if whole.sum().item() != 0)


def loaded(rank, seed):
    model = Half(rank)
    model.load_weights(checkpoint(seed).items())
    return model.state_dict()


@pytest.fixture
def trainer(clients, pair, monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", str(pair[0].socket))
    return clients[1]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_fetches_only_its_slices_and_staging_writes_nothing(trainer, rank):
    model = Half(rank)
    updater = Updater(Engine(model))
    before = Half(rank).state_dict()
    for version in (1, 2):
        commit(trainer, checkpoint(version) | {"unused": torch.ones(1000)})
        request = Request(model="m", version=version)
        eventually(lambda request=request: updater.stage(request, wait=False))
        assert same(dict(model.state_dict()), dict(before))
        assert updater.install(request).bytes == 4 * (48 + 64 + 96 + 8)
        assert same(dict(model.state_dict()), dict(before := loaded(rank, version)))


def test_a_loader_that_needs_values_gets_whole_tensors_and_a_warning(trainer):
    commit(trainer, checkpoint(1))
    model = Curious(1)
    with pytest.warns(rdmad.FallbackWarning, match="fetches whole tensors"):
        report = Updater(Engine(model)).install(Request(model="m"))
    assert report.bytes == sum(tensor.nbytes for tensor in checkpoint(1).values())
    assert same(dict(model.state_dict()), dict(loaded(1, 1)))


@pytest.mark.parametrize("adapter", ["down.lora_A", "down.ia3_l", "down.oft_R.weight"])
def test_a_loader_of_whole_tensors_is_given_no_adapter_to_pass_over(trainer, adapter):  # CURRENT
    commit(trainer, checkpoint(1) | {adapter: torch.ones(2, 2)})
    model = Curious(1)
    with (
        pytest.warns(rdmad.FallbackWarning),
        raises(rdmad.InvalidArgumentError, repr(adapter), "merge"),
    ):
        Updater(Engine(model)).install(Request(model="m"))
    assert same(dict(model.state_dict()), dict(Curious(1).state_dict()))


def test_what_would_load_by_half_is_refused_first(trainer, pair):  # WHOLE, case 35
    model = Half(0)
    updater = Updater(Engine(model))
    commit(trainer, {name: t for name, t in checkpoint(1).items() if name != "norm"})
    with raises(rdmad.InvalidArgumentError, "unfilled", "['norm']"):
        updater.install(Request(model="m"))
    commit(trainer, checkpoint(2) | {"down": torch.ones(8, 4)})
    with raises(rdmad.InvalidArgumentError, "loader refuses version 2"):
        updater.install(Request(model="m"))
    commit(trainer, checkpoint(3))
    pair[1].kill()
    with raises(rdmad.UnavailableError, "'trainer'"):
        updater.install(Request(model="m", version=3))
    assert same(dict(model.state_dict()), dict(Half(0).state_dict()))


def test_without_strict_what_is_missing_keeps_its_values(trainer):
    model = Half(0)
    commit(trainer, {"down": checkpoint(1)["down"]})
    Updater(Engine(model)).install(Request(model="m", strict=False))
    assert same(dict(model.state_dict()), Half(0).state_dict() | {"down": loaded(0, 1)["down"]})


def test_a_stage_neither_waits_for_a_commit_nor_outlives_its_run(trainer):
    model, request = Half(0), Request(model="m", version=7)
    updater = Updater(Engine(model))
    assert not updater.stage(request, wait=False)
    commit(trainer, checkpoint(1), version=7, run="died")
    assert updater.stage(request, wait=True)
    commit(trainer, checkpoint(2), version=7, run="resumed")
    assert updater.install(request).run == "resumed"
    assert same(dict(model.state_dict()), dict(loaded(0, 2)))


def test_a_stage_does_not_wait_out_a_job_that_is_over(pair, trainer, program):  # CURRENT
    earlier = program(pair[1])
    earlier("push(1, 3)")
    earlier.kill()
    eventually(lambda: pair[0].ctl("ls")["versions"][0]["over"])
    model, request = Half(0), Request(model="m", version=3, timeout=100)
    updater = Updater(Engine(model))
    with pytest.warns(rdmad.NextRunWarning):
        assert not updater.stage(request, wait=False)
    commit(trainer, checkpoint(2), version=3)
    assert updater.install(request).run == "@2"
    assert same(dict(model.state_dict()), dict(loaded(0, 2)))


def test_updaters_that_share_a_client_are_one_reader_who_stays(trainer):  # CURRENT
    with rdmad.connect() as shared:
        for version in (1, 2):
            commit(trainer, checkpoint(version))
            with contextlib.closing(Updater(Engine(Half(0)), lambda: shared)) as updater:
                updater.install(Request(model="m", version=version))
            trainer.wait_installed("m", version, timeout=30)
            assert [reader.version for reader in trainer.readers("m")] == [version]


class Lenient(Net):
    """Passes over names that it does not know, as engines' loaders do."""

    def load_weights(self, weights):
        own = self.state_dict()
        for name, whole in weights:
            if name in own:
                own[name].copy_(whole)


def test_adapters_that_the_loader_passes_over_are_refused_first(trainer):  # CURRENT
    adapters = {
        "blocks.0.0.lora_A.weight": torch.ones(2, 8),
        "blocks.0.0.lora_B.weight": torch.ones(12, 2),
    }
    commit(trainer, Net(1).state_dict() | adapters)
    model = Lenient(0)
    with contextlib.closing(Updater(Engine(model))) as updater:
        with raises(rdmad.InvalidArgumentError, "'blocks.0.0.weight' has the adapter"):
            updater.install(Request(model="m"))
        assert computes_as(model, Net(0))
        assert set(adapters) <= set(updater.install(Request(model="m", strict=False)).unread)
        assert computes_as(model, Net(1))


class ShortOfMemory(Engine):
    def reloading(self):
        raise MemoryError


def test_a_load_that_fails_does_not_count(trainer):  # CURRENT
    model = Lenient(0)
    with rdmad.connect() as shared:
        sound, failing = (Updater(kind(model), lambda: shared) for kind in (Engine, ShortOfMemory))
        commit(trainer, Net(1))
        sound.install(Request(model="m"))
        commit(trainer, Net(2))
        with pytest.raises(MemoryError):
            failing.install(Request(model="m"))
        gc.collect()  # The traceback has the views.
        assert computes_as(model, Net(1))
        with raises(rdmad.DeadlineExceededError, "serves version 1"):
            trainer.wait_installed("m", 2, timeout=0.3)
        sound.install(Request(model="m"))
        assert computes_as(model, Net(2))
        trainer.wait_installed("m", 2, timeout=30)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w2_weight = torch.nn.Parameter(torch.zeros(4, 4, 4))  # With a row of padding.

    def load_weights(self, weights):
        for name, whole in weights:
            self.w2_weight.data[int(name), :3].copy_(whole[:, 1:].t().contiguous())


def test_padded_experts_load_but_not_a_missing_or_oversized_one(trainer):  # Case 34
    model = Experts()
    updater = Updater(Engine(model))
    experts = {str(i): torch.randn(4, 4) for i in range(4)}
    commit(trainer, {name: experts[name] for name in "012"})
    with raises(rdmad.InvalidArgumentError, "unfilled"):
        updater.install(Request(model="m"))
    commit(trainer, experts | {"3": torch.ones(5, 4)})
    with raises(rdmad.InvalidArgumentError, "loader refuses"):
        updater.install(Request(model="m"))
    assert not model.w2_weight.any()
    commit(trainer, experts)
    with torch.inference_mode():
        updater.install(Request(model="m"))
    assert same(model.w2_weight[:, :3], torch.stack([t[:, 1:].t() for t in experts.values()]))


def install_unless_rank_1_cannot(socket):
    rank = torch.distributed.get_rank()
    os.environ["RDMAD_SOCKET"] = socket + ("-absent" if rank == 1 else "")
    model = Half(rank)
    with pytest.raises(rdmad.Error) as caught:
        Updater(Engine(model, torch.distributed.group.WORLD)).install(Request(model="m"))
    assert same(dict(model.state_dict()), dict(Half(rank).state_dict()))
    return str(caught.value)


def test_if_one_rank_fails_none_loads(client, daemon, tmp_path):  # WHOLE, case 39
    commit(client, checkpoint(1))
    with Ranks(2, tmp_path / "store") as ranks:
        errors = ranks.run(install_unless_rank_1_cannot, str(daemon.socket))
    assert errors[0] == f"another rank of this replica failed: {errors[1]}"


def test_the_sglang_loader_obeys_its_request(trainer):
    commit(trainer, checkpoint(1))
    model = Half(1)
    rdmad.sglang.load_weights(model, rdmad.sglang.request("m", 1, install=False))
    assert same(dict(model.state_dict()), dict(Half(1).state_dict()))
    rdmad.sglang.load_weights(model, rdmad.sglang.request("m", 1))
    assert same(dict(model.state_dict()), dict(loaded(1, 1)))
    with raises(rdmad.InvalidArgumentError, "send only"):
        rdmad.sglang.load_weights(model, checkpoint(1).items())


def test_any_view_is_cut_from_its_bound():
    dice = random.Random(0)
    whole = torch.arange(4 * 6 * 8).reshape(4, 6, 8)
    for _ in range(2000):
        view = whole
        for _ in range(dice.randrange(4)):
            if view.ndim == 0:
                break
            d = dice.randrange(view.ndim)
            start = dice.randrange(view.shape[d])
            view = dice.choice(
                [
                    view.narrow(d, start, dice.randint(1, view.shape[d] - start)),
                    view.select(d, start),
                    view.transpose(0, d),
                    view[:: dice.randint(1, 3)],
                    view.unsqueeze(d).expand(*view.shape[:d], 2, *view.shape[d:]),
                    view.view(-1) if view.is_contiguous() else view,
                    view.unflatten(d, (2, -1)) if view.shape[d] % 2 == 0 else view,
                ]
            )
        box = boxes.bound(view, (4, 6, 8))
        values = whole[tuple(slice(o, o + n) for o, n in zip(box.offset, box.extent, strict=True))]
        assert torch.equal(boxes.cut(view, (4, 6, 8), box, values.contiguous()), view)


def test_no_adapter_imports_a_framework_until_it_is_used():
    source = """
        import importlib.metadata, sys, rdmad.sglang, rdmad.vllm
        (plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="rdmad")
        assert callable(plugin.load())
        print([name for name in ("torch", "vllm", "sglang") if name in sys.modules])
    """
    assert run_script(source, python=sys.executable) == "[]"
