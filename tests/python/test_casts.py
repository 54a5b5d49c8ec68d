import itertools

import numpy as np
import pytest
import torch

from tests.python.helpers import commit, same

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def hard_cases(dtype):
    """Every 16-bit value; or for fp32 all of those with tails around each tie, and random ones."""
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype.itemsize == 2:
        return high.to(torch.int16).view(dtype)
    tails = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    edges = (high[:, None] * 2**16 + tails).to(torch.int32).flatten()
    noise = torch.randint(-(2**31), 2**31, (2**21,), generator=torch.Generator().manual_seed(0))
    return torch.cat([edges, noise.to(torch.int32)]).view(dtype)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)), ids=str)
@pytest.mark.parametrize("flush_denormals", [False, True])
def test_casts_are_torchs_bit_for_bit(client, source, target, flush_denormals):
    dense = hard_cases(source)
    tensors = {"dense": dense, "strided": dense.view(256, -1).T, "rows": dense.view(256, -1)[:, 3:]}
    expected = {name: tensor.to(target) for name, tensor in tensors.items()}
    torch.set_flush_denormal(flush_denormals)
    try:
        commit(client, tensors, dtype=target)
    finally:
        torch.set_flush_denormal(False)
    for name, got in client.pull("m").items():
        # torch's own bits for a NaN depend on the strides, so those only have to stay NaNs.
        is_nan = expected[name].isnan()
        assert torch.equal(got.isnan(), is_nan)
        assert same(got[~is_nan], expected[name][~is_nan])


def test_a_dtype_for_each_pattern_and_none_for_what_is_not_castable(client):
    tensors = {
        "mlp.weight": torch.randn(4),
        "mlp.router.bias": torch.randn(4),
        "mlp.weight_scale": torch.randn(4).half(),
        "steps": torch.tensor([2**40 + 1]),
        "mask": torch.tensor([True]),
        "quantised": torch.randn(4).to(torch.float8_e4m3fn),
        "double": torch.randn(4).double(),
    }
    commit(client, tensors, dtype={"*": torch.bfloat16, "*.router.*": None, "*_scale": "fp32"})
    tensors["mlp.weight"] = tensors["mlp.weight"].bfloat16()
    tensors["mlp.weight_scale"] = tensors["mlp.weight_scale"].float()
    assert same(client.pull("m"), tensors)


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("f2"), "float16", "F16", torch.half])
def test_spellings(client, dtype):
    commit(client, {"w": np.ones(2, np.float32)}, dtype=dtype)
    assert client.pull("m")["w"].dtype == torch.float16


def test_tied_names_with_different_casts_are_two_tensors(client):
    weight = torch.randn(4)
    commit(client, {"embed": weight, "head": weight}, dtype={"embed": torch.bfloat16})
    assert same(client.pull("m"), {"embed": weight.bfloat16(), "head": weight})
