"""Pushes that quantise GPU memory store what the CPU would."""

import numpy as np
import pytest

import rdmad
from tests.doubles.hosts import Gpu
from tests.gpu.device_array import DeviceArray, Memory
from tests.gpu.engine import values
from tests.gpu.helpers import gpu_node, gpu_pair, launches
from tests.system.helpers import fails, pulled

FP8 = {"*": "block", "embed": "tensor"}


def stored_from_the_host(node, engine, step):
    on_host = engine(node, device=None)
    on_host.push(step, fp8=FP8, run="reference")
    on_host.commit()
    return pulled(node)


def test_a_push_is_one_launch_for_blocks_and_another_for_tensor_scales(lab, engine):
    node = gpu_node(lab, "solo")
    trainer = engine(node)
    assert trainer.push(1, fp8=FP8) == ""
    trainer.commit()
    assert [n for n, kind in launches(node.host, trainer.process) if kind == "fp8"] == [3, 1]
    stored = pulled(node)
    assert (stored["down"].dtype, stored["down_scale_inv"].shape) == ("F8_E4M3", (8, 18))
    assert stored == stored_from_the_host(node, engine, 1)


@pytest.mark.parametrize(
    ("flags", "pins", "devices", "streamed"),
    [
        ([], True, {}, True),
        ([], True, {"down": None, "odd": None}, False),
        (["--gpu-memory=0"], True, {}, False),
        (["--gpu-memory=0"], False, {}, False),
        ([], True, {"embed": 1}, False),
    ],
    ids=["streamed", "host_to_gpu", "to_pinned_host", "to_host", "two_gpus"],
)
def test_any_mix_of_host_and_gpus(lab, engine, flags, pins, devices, streamed):
    node = gpu_node(lab, "solo", *flags, gpus=[Gpu(pins=pins), Gpu(pins=pins)])
    trainer, stored = engine(node, devices=devices), {}
    for step in (1, 2):
        trainer.push(step, fp8=FP8, streamed=streamed)
        trainer.commit()
        stored[step] = pulled(node)
    assert stored == {step: stored_from_the_host(node, engine, step) for step in stored}


def test_cut_blocks_take_one_more_launch_to_measure_and_one_to_write(lab, engine):
    node = gpu_node(lab, "solo")
    trainers = [engine(node, rank, 3) for rank in range(3)]
    for trainer in trainers:
        trainer.send("push", 1, fp8=FP8)
    for trainer in trainers:
        trainer.answer()
    trainers[0].commit()
    # The middle rank has whole rows of blocks of `down`, a cut one on each side, `embed` and `odd`.
    assert [n for n, kind in launches(node.host, trainers[1].process) if kind == "fp8"] == [1, 4, 4]
    assert pulled(node) == stored_from_the_host(node, engine, 1)


def on_gpu(given):
    array = DeviceArray(
        Memory(given.nbytes, 0),
        lambda flat: flat[: given.nbytes].view(given.dtype).reshape(given.shape),
    )
    array.set(given)
    return array


def push_in_pieces(rank, step, streamed, on_host):
    """One rank has all the rows, in shards of 100. Returns how much of the part is on the GPU."""
    tensors = {}
    for name in ["down", "odd", "embed"]:
        whole, place = values(name, 1), np.asarray if name in on_host else on_gpu
        tensors[name] = [
            rdmad.Shard(place(whole[row : row + 100]), whole.shape, (row, 0))
            for row in range(0, len(whole), 100)
        ]
    tensors["norm"] = on_gpu(values("norm", 1))
    given = iter(tensors.items()) if streamed else tensors
    push = rank.client.push("policy", given, version=step, fp8=FP8)
    push.wait_committed()
    return push.gpu_bytes


@pytest.mark.parametrize(
    ("budget", "pins", "on_host"),
    [("1GiB", True, ["odd"]), ("2MiB", True, []), ("0", True, []), ("0", False, [])],
    ids=["to_gpu", "spilled", "to_pinned_host", "to_host"],
)
def test_cut_blocks_in_any_place_from_dicts_and_streams(lab, engine, budget, pins, on_host):
    """The reader is on another node, so that it checks the part's checksums."""
    flags = [f"--gpu-memory={budget}", "--transports=tcp"]
    node, reader = gpu_pair(lab, lambda _: [], *flags, gpu=Gpu(pins=pins))
    trainer, stored = engine.start(node), []
    for step, streamed in enumerate([False, True, True], 1):
        held = trainer.call(push_in_pieces, step, streamed, on_host)
        assert {"1GiB": held > 2**21, "2MiB": 0 < held <= 2**21, "0": held == 0}[budget]
        stored.append(pulled(reader))
    assert stored == [stored_from_the_host(node, engine, 1)] * 3


def test_replicas_on_gpus_are_compared(lab, engine):
    node = gpu_node(lab, "solo")
    trainers = [engine(node, rank, 2) for rank in range(2)]
    for trainer in trainers:
        trainer.push(1, fp8={"down": "block"})
    trainers[0].commit()
    for rank, trainer in enumerate(trainers):
        trainer.fill(2 + rank, ["norm"])
        trainer.push(2, fill=False, fp8={"down": "block"})
    with fails("'norm'", "different values"):
        trainers[0].commit()


def push_wide(rank, kind, wide_on_gpu, ballast_on_gpu):
    """It takes several bands both down and across. The ballast decides where the segment is."""

    def place(array, is_on_gpu):
        return on_gpu(array) if is_on_gpu else array

    wide = np.random.default_rng(0).standard_normal((130, 33_000)).astype(np.float16)
    tensors = {
        "wide": place(wide, wide_on_gpu),
        "ballast": place(np.zeros(5_000_000, np.uint8), ballast_on_gpu),
    }
    rank.client.push("policy", tensors, fp8=kind).wait_committed()


@pytest.mark.parametrize("kind", ["block", "tensor"])
def test_a_weight_that_is_not_where_its_segment_is_goes_in_bands(lab, engine, kind):
    node = gpu_node(lab, "solo")
    trainer, stored = engine(node), []
    for places in [(False, False), (True, False), (False, True)]:
        trainer.call(push_wide, kind, *places)
        stored.append(pulled(node))
    assert stored[0] == stored[1] == stored[2]
    assert "fp8" not in [kind for _, kind in launches(node.host, trainer.process)]
