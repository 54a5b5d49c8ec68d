"""What an adapter must be, whichever engine takes it."""

import json

import pytest
import torch

import rdmad
from rdmad._serving.lora import fetch_adapter
from tests.python.helpers import commit, raises, same
from tests.python.serving.loaders import NEWEST

CONFIG = {"r": 2, "lora_alpha": 4}


def factors(layer="q", a=(2, 8), b=(8, 2)):
    return {f"{layer}.lora_A.weight": torch.randn(a), f"{layer}.lora_B.weight": torch.randn(b)}


@pytest.fixture
def fetch(clients):
    def fetch(tensors, text):
        commit(clients[1], tensors, metadata=text and {"adapter_config.json": text})
        with fetch_adapter(lambda: clients[0], NEWEST) as adapter:
            return adapter

    return fetch


def test_it_comes_with_its_configuration(fetch, clients):
    adapter = fetch(tensors := factors(), "\ufeff" + json.dumps(CONFIG))
    assert adapter.config == CONFIG
    assert same(adapter.tensors, tensors)
    clients[1].wait_installed("m", adapter.served.version, timeout=30)


def test_a_bad_configuration(fetch):
    for text, phrase in (
        (None, "no LoRA"),
        ("{", "bad configuration"),
        ("{}", "lora_alpha"),
        (json.dumps(CONFIG | {"r": 0}), "no rank"),
        (json.dumps(CONFIG | {"init_lora_weights": "pissa_niter_4"}), "base weights"),
    ):
        with raises(rdmad.InvalidArgumentError, phrase):
            fetch(factors(), text)


def test_factors_that_an_engine_would_pad(fetch):
    for tensors, phrase in (
        ({"q.weight": torch.ones(8, 8)}, "no lora_A"),
        ({"q.lora_A.default.weight": torch.ones(2, 8)}, 'lora="adapter"'),
        ({"q.lora_A.weight": torch.ones(2, 8)}, "lacks the matrix 'q.lora_B.weight'"),
        ({"e.lora_embedding_B": torch.ones(8, 2)}, "lacks the matrix 'e.lora_embedding_A'"),
        (factors(a=(16,)), "lacks the matrix 'q.lora_A.weight'"),
        (factors(a=(1, 8)), "at rank 1, and its B at 2"),
        (factors(a=(4, 8), b=(8, 4)), "r=2"),
    ):
        with raises(rdmad.InvalidArgumentError, phrase):
            fetch(tensors, json.dumps(CONFIG))


@pytest.mark.parametrize(
    ("layer", "more"),
    [("q", {"rank_pattern": {"q": 6}}), ("mlp.experts", {}), ("mlp.experts.base_layer", {})],
)
def test_other_ranks_that_peft_writes(fetch, layer, more):
    tensors = factors(layer, (6, 8), (8, 6))
    assert same(fetch(tensors, json.dumps(CONFIG | more)).tensors, tensors)
