"""Wants without memory, for the host."""

import contextlib

import numpy as np
import pytest
import torch

import rdmad
from rdmad import _core, _frameworks

WEIGHTS = {"a": torch.arange(24.0).reshape(4, 6).bfloat16(), "b": torch.arange(5)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, "BF16", "bfloat16"])
def test_they_are_read_in_order_and_then_count_as_installed(client, dtype):
    client.push("m", WEIGHTS, version=1).wait_committed()
    halves = [rdmad.Want(dtype, (4, 3), (4, 6), (0, column)) for column in (3, 0)]
    wants = rdmad.Wants({"b": rdmad.Want(np.int64, (5,)), "a": halves})
    with client.stage("m", wants) as staged:
        (b, right, left), names = zip(*[pair[::-1] for pair in staged.read()], strict=True)
        assert len(staged.tensors()["a"]) == 2
    assert names == ("b", "a", "a")
    assert b.equal(WEIGHTS["b"])
    assert torch.cat([left, right], 1).equal(WEIGHTS["a"])
    client.wait_installed("m", 1, timeout=30)


def test_a_loader_that_counts_them_has_installed_unless_it_fails(client):  # CURRENT
    wants = rdmad.Wants({"b": rdmad.Want("I64", (5,))})
    client.push("m", WEIGHTS, version=1).wait_committed()
    with client.stage("m", wants) as staged:
        next(staged.read(4 * 2**30))
    client.wait_installed("m", 1, timeout=30)

    client.push("m", WEIGHTS, version=2).wait_committed()
    with contextlib.suppress(KeyError), client.stage("m", wants) as staged:
        raise KeyError(next(staged.read())[0])
    assert [reader.version for reader in client.readers("m")] == [1]


def test_nothing_is_given_if_torch_cannot_hold_the_last(client):  # WHOLE
    client.push("m", WEIGHTS, version=1).wait_committed()
    wants = rdmad.Wants({"b": rdmad.Want("I64", (5,)), "a": rdmad.Want("BF16", (4, 6))})
    with client.stage("m", wants) as staged, pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch, "bfloat16")
        with pytest.raises(rdmad.InvalidArgumentError, match="torch cannot hold"):
            staged.read()


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: rdmad.Want("half", (1,)), "give one of torch or NumPy"),
        (lambda: rdmad.Want("F32", (1,), (1, 1)), "numbers of dimensions"),
        (lambda: rdmad.Wants({"a": (1, 2)}), "give an rdmad.Want"),
        (lambda: rdmad.Wants([("a", rdmad.Want("F32", (1,)))]), "give a dict"),
        (lambda: rdmad.Wants({}, device="gpu"), "such as 'cuda:0'"),
        (lambda: rdmad.Wants({"a": rdmad.Want("F32", (3,), (4,), (2,))}), "tensor 'a'"),
    ],
)
def test_mistakes_are_named(make, phrase):
    with pytest.raises(rdmad.InvalidArgumentError, match=phrase):
        make()


def test_they_are_no_destination(client):
    client.push("m", WEIGHTS, version=1).wait_committed()
    with pytest.raises(rdmad.InvalidArgumentError, match="no memory to install into"):
        client.pull("m", rdmad.Wants({"b": rdmad.Want("I64", (5,))}))
    with pytest.raises(rdmad.InvalidArgumentError, match="nothing is wanted"):
        client.stage("m", rdmad.Wants({}))
    with client.stage("m") as staged, pytest.raises(rdmad.FailedPreconditionError):
        staged.read()


@pytest.mark.parametrize("shape", [[4, 6], [0, 6], []])
def test_a_windows_bytes_become_a_tensor(shape):
    expected = torch.randn(shape).bfloat16()
    capsule = torch.utils.dlpack.to_dlpack(expected.reshape(-1).view(torch.uint8))
    assert _frameworks.adopt_tensor("a", _core.DType.BF16, shape, capsule).equal(expected)
