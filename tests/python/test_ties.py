"""CURRENT: a tied weight is filled from its twin only where the trainer's was tied too."""

import pytest
import torch
from torch.nn.utils import prune

import rdmad
from tests.python.helpers import commit, raises
from tests.python.test_names import TOKENS, Tiny


def in_a_sequential(model):
    model.head = torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False))


def normalised(model):
    torch.nn.utils.parametrizations.weight_norm(model.head)


def pruned(model):
    prune.l1_unstructured(model.head, "weight", 0.5)


@pytest.mark.parametrize("change", [in_a_sequential, normalised, pruned])
def test_a_tie_does_not_stand_in_for_a_weight_that_has_another_name(client, change):
    trainer, server = Tiny(tied=True), Tiny(tied=True)
    change(trainer)
    commit(client, trainer.state_dict())
    before = server(TOKENS)
    with raises(rdmad.NotFoundError, "no tensor 'head.weight'", "its 'head.", "untie"):
        client.pull("m", server)
    assert torch.equal(server(TOKENS), before)
    assert client.pull("m", server, strict=False).missing == ["head.weight"]
    assert client.verify("m", server) == ["head.weight"]
