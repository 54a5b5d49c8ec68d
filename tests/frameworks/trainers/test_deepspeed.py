"""Real DeepSpeed engines on CPU ranks, which take optimiser steps."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rdmad
from tests.docs.examples import example
from tests.frameworks.trainers.architectures import TOKENS, build, output, saved
from tests.frameworks.trainers.shares import assert_shared, bytes_of, measure
from tests.frameworks.trainers.test_peft import adapted, lora
from tests.python.helpers import raises

MOE, TIED = "Qwen3MoeForCausalLM", "Qwen3ForCausalLM"


def trained_engine(model, stage):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or it would compile that.
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 100}
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    engine, *_ = deepspeed.initialize(model=model.train(), optimizer=optimiser, config=config)
    for _ in range(2):
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
        engine.step()
    engine.eval()
    return engine


def model_of(architecture, has_adapters):
    return adapted(architecture, lora()) if has_adapters else build(architecture, 1)


def train_and_push(socket, architecture, has_adapters, stage):
    engine = trained_engine(model_of(architecture, has_adapters), stage)
    with rdmad.connect(socket) as client:
        recipe = example("docs/trainers.md", 'push("policy", engine')
        cost = measure(lambda: recipe.run(client=client, engine=engine, step=1))
        if stage == 3 and not has_adapters:
            assert client.verify("policy", engine, 1) == []
            with raises(rdmad.InvalidArgumentError, "ZeRO-3", "discard"):
                client.pull("policy", engine, version=1)
    return cost, output(engine)


@pytest.mark.parametrize(
    ("architecture", "has_adapters", "stage"),
    [
        pytest.param(MOE, False, 3, marks=pytest.mark.short),
        (TIED, False, 3),
        (TIED, True, 3),
        (TIED, False, 2),
    ],
)
def test_a_plain_model_gets_the_engines_logits(
    four_ranks, daemon, client, architecture, has_adapters, stage
):
    results = four_ranks.run(train_and_push, daemon.socket, architecture, has_adapters, stage)
    costs, logits = [cost for cost, _ in results], results[0][1]
    untrained, server = model_of(architecture, has_adapters), build(architecture, 2)
    assert not client.pull("policy", server).unread
    torch.testing.assert_close(output(server), logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(output(untrained), logits, atol=0.01)

    assert_shared(costs, saved(server), most=0.26 if stage == 3 else 1)
    factors = {name: tensor for name, tensor in untrained.state_dict().items() if ".lora_" in name}
    assert all(cost.wire <= bytes_of(factors) + 16 * len(factors) for cost in costs)


def refuse_what_cannot_be_placed(socket):
    """These settings need other hardware or other models, so their marks go on a real engine."""
    engine = trained_engine(build(TIED, 1), 3)
    parameter = next(engine.parameters())
    partition, quantised = parameter.ds_tensor, parameter.ds_tensor.to(torch.int8)
    quantised.status = partition.status
    with rdmad.connect(socket) as client:
        for owner, field, value, phrase in [
            (engine, "pipeline_parallelism", True, "pipeline parallelism"),
            (engine, "mp_world_size", 2, "tensor parallelism"),
            (engine, "has_moe_layers", True, "MoE"),
            (partition, "status", type(partition.status).NOT_AVAILABLE, "swapped out"),
            (parameter, "ds_tensor", quantised, "quantised"),
        ]:
            marked = mock.patch.dict(vars(owner), {field: value})
            with marked, raises(rdmad.InvalidArgumentError, phrase):
                client.push("policy", engine, version=1)


def test_parts_that_look_whole_are_refused(four_ranks, daemon, client):
    four_ranks.run(refuse_what_cannot_be_placed, daemon.socket)
    assert client.versions("policy") == []
