"""An FP8 weight and its scales are one unit, whether a push made them or a checkpoint had them."""

import pytest
import safetensors.torch
import torch

import rdmad
from rdmad._serving.updater import Engine, Request, Updater
from tests.python.fp8_reference import quantised
from tests.python.helpers import bits, commit, commit_ranks, raises, same
from tests.system.helpers import run

WHOLE = torch.randn(3712, 256, generator=torch.Generator().manual_seed(0))
VERSION = quantised("w", WHOLE) | {"norm": torch.ones(8)}


@pytest.fixture(params=["quantised", "ready-made"])
def reader(client, request):
    if request.param == "quantised":
        commit(client, {"w": WHOLE, "norm": VERSION["norm"]}, fp8="block")
    else:
        commit(client, VERSION)
    return client


def blank(*names):
    return {name: torch.zeros_like(VERSION[name]) for name in names}


def share(name, start, end, dim=0):
    whole = VERSION[name]
    empty = torch.zeros_like(whole.narrow(dim, start, end - start).contiguous())
    return rdmad.Shard(empty, whole.shape, (0, start) if dim else (start, 0))


def is_filled(name, shard):
    sides = zip(shard.offset, shard.tensor.shape, strict=True)
    return same(shard.tensor, VERSION[name][tuple(slice(at, at + n) for at, n in sides)])


def test_rows_on_one_node_reshard_to_columns_on_another(clients):
    reader, trainer = clients
    cuts = [(0, 1280), (1280, 1408), (1408, 3712)]
    parts = [{"w": rdmad.Shard(WHOLE[a:b], WHOLE.shape, (a, 0))} for a, b in cuts]
    commit_ranks(trainer, parts, fp8="block")
    for rank in range(2):
        into = {
            "w": share("w", 128 * rank, 128 * rank + 128, dim=1),
            "w_scale_inv": share("w_scale_inv", rank, rank + 1, dim=1),
        }
        assert list(reader.pull("m", into, version=1).bytes_by_transport) == ["tcp"]
        assert all(is_filled(name, shard) for name, shard in into.items())


@pytest.mark.parametrize("strict", [True, False])
def test_a_destination_without_the_scales_is_refused(reader, strict):  # WHOLE, case 35
    into = blank("w", "norm")
    assert reader.verify("m", into) == ["w", "norm"]
    with raises(rdmad.InvalidArgumentError, "tensor 'w'", "add 'w_scale_inv'"):
        reader.pull("m", into, strict=strict)
    with raises(rdmad.InvalidArgumentError, "add 'w_scale_inv'"):
        reader.subscribe("m", into, strict=strict).wait(30)
    assert not any(bits(tensor).any() for tensor in into.values())


def test_scales_of_the_other_kind_do_not_count(reader):  # Case 35
    with raises(rdmad.InvalidArgumentError, "add 'w_scale_inv'"):
        reader.pull("m", blank("w") | {"w_scale": torch.zeros(())}, strict=False)


@pytest.mark.parametrize("pushed", ["w", "w_scale_inv"])
def test_skipping_what_is_missing_never_updates_half_a_unit(client, pushed):  # Case 35
    commit(client, {name: VERSION[name] for name in (pushed, "norm")})
    with raises(rdmad.NotFoundError, "tensor 'w'", "'w_scale_inv'", "push both"):
        client.pull("m", blank(*VERSION), strict=False)
    assert client.verify("m", VERSION) == [name for name in ("w", "w_scale_inv") if name != pushed]
    commit(client, {"norm": VERSION["norm"]})
    assert client.pull("m", blank(*VERSION), strict=False).missing == ["w", "w_scale_inv"]


def test_a_tied_weight_needs_its_scales_under_only_one_name(client):
    commit(client, VERSION | {"tied": VERSION["w"]})
    into = blank(*VERSION)
    client.pull("m", into | {"tied": into["w"]})
    assert same(into, VERSION)


def test_a_box_of_scales_that_is_wanted_twice_counts_once(reader):
    into = {"w": share("w", 0, 256), "w_scale_inv": [share("w_scale_inv", 0, 1) for _ in range(2)]}
    with raises(rdmad.InvalidArgumentError, "needs box [0:2, 0:2]"):
        reader.pull("m", into)


def test_rdmactl_warns_of_block_scales_under_the_other_name(client, daemon, tmp_path):
    commit(client, {"w": VERSION["w"], "w_scale": VERSION["w_scale_inv"]})
    errors = run("rdmactl", "pull", "m", tmp_path, "--socket", daemon.socket, "--shard", "1/2")[2]
    assert "warning: tensor 'w': its box [1856:3712, 0:256] needs" in errors


def test_one_tensor_at_a_time_still_works(reader):
    for name in VERSION:
        into = blank(name)
        reader.pull("m", into, version=1)
        assert same(into[name], VERSION[name])


@pytest.mark.parametrize(
    ("rows", "blocks", "phrases"),
    [
        ((0, 1856), (0, 14), ["[0:1856, 0:256] needs box [0:15, 0:2]", "[0:14, 0:2]"]),
        ((128, 256), (0, 1), ["needs box [1:2, 0:2]"]),
        ((1856, 3712), (14, 29), ["rows 1856:3712 cut through", "1792:1920"]),
    ],
    ids=["divided_evenly", "another_ranks", "starts_in_a_block"],
)
def test_boxes_that_do_not_correspond_are_refused(reader, rows, blocks, phrases):  # Case 33
    into = {"w": share("w", *rows), "w_scale_inv": share("w_scale_inv", *blocks)}
    with raises(rdmad.InvalidArgumentError, "tensor 'w'", "'w_scale_inv'", *phrases):
        reader.pull("m", into)
    assert not any(bits(shard.tensor).any() for shard in into.values())
    reader.pull("m", into, strict=False)
    assert all(is_filled(name, shard) for name, shard in into.items())


@pytest.mark.parametrize(
    ("rows", "blocks"),
    [
        ([(0, 1856)], [(0, 15)]),
        ([(192, 256)], [(1, 2)]),
        ([(1856, 3712)], [(0, 29)]),
        ([(0, 256), (512, 640)], [(0, 1), (1, 2), (4, 5)]),
        ([(3712, 3712)], [(29, 29)]),
    ],
    ids=["ends_in_a_block", "within_a_block", "all_scales", "lists", "empty"],
)
def test_boxes_that_correspond(reader, rows, blocks):
    into = {
        "w": [share("w", *span) for span in rows],
        "w_scale_inv": [share("w_scale_inv", *span) for span in blocks],
    }
    reader.pull("m", into)
    assert all(is_filled(name, shard) for name in into for shard in into[name])


def test_rdmactl_cuts_as_it_is_told_and_warns(reader, daemon, tmp_path):  # Case 33
    command = ["pull", "m", tmp_path, "--socket", daemon.socket, "--shard", "1/2"]
    status, _, errors = run("rdmactl", *command)
    assert status == 0
    assert "warning: tensor 'w': its box [1856:3712, 0:256] needs box [14:29, 0:2]" in errors
    written = safetensors.torch.load_file(tmp_path / "model-rank-1-of-2.safetensors")
    assert same(written, {name: tensor.chunk(2)[1] for name, tensor in VERSION.items()})
    assert run("rdmactl", *command, "--split", "w*=1")[::2] == (0, "")


class LowerHalf(torch.nn.Module):
    """Its loader reads scales as case 33's fix does: all that its rows touch."""

    def __init__(self):
        super().__init__()
        self.starts = {"w": 1856, "w_scale_inv": 14}
        for name, start in self.starts.items():
            empty = torch.zeros_like(VERSION[name][start:])
            self.register_parameter(name, torch.nn.Parameter(empty, requires_grad=False))

    def load_weights(self, weights):
        for name, whole in weights:
            if name in self.starts:
                getattr(self, name).data.copy_(whole[self.starts[name] :])


def test_an_engines_loader_cuts_as_it_likes(reader, daemon, monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", str(daemon.socket))
    model = LowerHalf()
    with pytest.warns(rdmad.UsageWarning, match=r"no rank reads \['norm'\]"):
        Updater(Engine(model)).install(Request(model="m"))
    expected = {name: VERSION[name][start:] for name, start in model.starts.items()}
    assert same(dict(model.state_dict()), expected)


def test_a_ranks_own_scales_beside_a_sharded_weight_retire_nothing(client):  # CURRENT
    commit(client, VERSION, keep=1)
    parts = [
        {"w": rdmad.Shard(half, (512, 256), (256 * rank, 0)), "w_scale_inv": torch.ones(2, 2)}
        for rank, half in enumerate(VERSION["w"][:512].chunk(2))
    ]
    pushes = [
        client.push("m", part, version=2, rank=rank, world_size=2, keep=1)
        for rank, part in enumerate(parts)
    ]
    for push in pushes:
        with raises(rdmad.InvalidArgumentError, "'w_scale_inv' of shape [2, 2]", "need [4, 2]"):
            push.wait_committed()
    assert same(client.pull("m"), VERSION)
