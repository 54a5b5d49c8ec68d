"""Pushes that quantise GPU memory store what the CPU would."""

import numpy as np
import pytest

from tests.doubles.hosts import Gpu
from tests.gpu.device_array import DeviceArray, Memory
from tests.gpu.helpers import gpu_node, launches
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

    def place(values, on_gpu):
        if not on_gpu:
            return values
        array = DeviceArray(
            Memory(values.nbytes, 0),
            lambda flat: flat[: values.nbytes].view(values.dtype).reshape(values.shape),
        )
        array.set(values)
        return array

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
