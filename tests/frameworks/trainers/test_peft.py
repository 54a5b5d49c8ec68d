"""Real PEFT models, merged into their base or as an adapter alone."""

import copy

import peft
import pytest
import torch
from torch.distributed.tensor import Shard

import rdmad
from tests.docs.examples import example
from tests.frameworks.trainers.architectures import build, fsdp1, fsdp2, output, saved
from tests.frameworks.trainers.shares import assert_shared, bytes_of, push_measured
from tests.python.helpers import commit, raises, same

pytestmark = pytest.mark.short
Invalid = rdmad.InvalidArgumentError
DENSE, TIED, MOE = "LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def lora(**options):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options)


METHODS = {
    "lora": (DENSE, lora()),
    "dora": (DENSE, lora(use_dora=True)),
    "ranks that differ": (DENSE, lora(use_rslora=True, rank_pattern={"q_proj": 5})),
    "whole modules": (DENSE, lora(target_modules=["q_proj"], modules_to_save=["lm_head", "norm"])),
    "embeddings": (DENSE, lora(target_modules=["embed_tokens", "v_proj"])),
    "some tokens": (DENSE, lora(trainable_token_indices=[11, 12])),
    "tied": (TIED, lora()),
    "experts": (MOE, lora(target_modules=["q_proj"], target_parameters=EXPERTS)),
    "ia3": (DENSE, peft.IA3Config()),
    "loha": (DENSE, peft.LoHaConfig(r=3, target_modules=["q_proj", "down_proj"])),
}


def adapted(architecture, config, seed=1):
    """Its base is always the same, and the seed is the adapter's."""
    model = peft.get_peft_model(build(architecture, 1), copy.deepcopy(config))
    train(model, seed)
    return model.eval()


@torch.no_grad()
def train(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.copy_(torch.randn(parameter.shape, generator=generator) / 4)


def assert_computes_as(client, architecture, trainer, **changes):
    server = build(architecture, 2, **changes)
    assert not client.pull("m", server).unread
    torch.testing.assert_close(output(server), output(trainer), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_merging_gives_what_peft_does_and_leaves_the_trainer_alone(client, method):
    trainer = adapted(*METHODS[method])
    before = copy.deepcopy(trainer)
    commit(client, trainer)
    assert same(trainer.state_dict(), before.state_dict())
    assert same(output(trainer), output(before))
    assert same(client.pull("m"), saved(before.merge_and_unload()))
    assert_computes_as(client, METHODS[method][0], trainer)


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_alone_is_what_peft_saves(client, daemon, tmp_path, method):
    trainer, server = adapted(*METHODS[method]), adapted(*METHODS[method], seed=2)
    commit(client, trainer, lora="adapter")
    expected = peft.get_peft_model_state_dict(trainer, save_embedding_layers=False)
    assert same(client.pull("m"), expected)
    client.pull("m", server)
    assert same(output(server), output(trainer))
    daemon.ctl("pull", "m", tmp_path)
    opened = peft.PeftModel.from_pretrained(build(METHODS[method][0], 1), tmp_path)
    assert same(output(opened), output(trainer))


LAYOUTS = {
    "fsdp2": fsdp2,
    "hsdp": lambda model: fsdp2(model, (2, 2)),
    "fsdp1": lambda model: fsdp1(model, use_orig_params=True),
    "columns": lambda model: fsdp2(model, shard_placement_fn=lambda p: Shard(p.ndim - 1)),
}


def push_sharded(socket, method, layout, form):
    return push_measured(socket, LAYOUTS[layout](adapted(*METHODS[method])), lora=form)


@pytest.mark.parametrize(
    ("method", "layout"),
    [(method, "fsdp2") for method in ("lora", "dora", "whole modules", "tied", "experts")]
    + [("lora", layout) for layout in list(LAYOUTS)[1:]],
)
def test_sharded_ranks_share_only_the_adapters(four_ranks, daemon, client, method, layout):
    costs = four_ranks.run(push_sharded, daemon.socket, method, layout, "merge")
    trainer = adapted(*METHODS[method])
    factors = {name: tensor for name, tensor in trainer.state_dict().items() if ".lora_" in name}
    assert_computes_as(client, METHODS[method][0], trainer)
    expected = saved(trainer.merge_and_unload())
    assert same(client.pull("m"), expected)
    assert_shared(costs, expected, most=0.55 if layout == "hsdp" else 0.34)
    assert all(0 < cost.wire <= bytes_of(factors) + 16 * len(factors) for cost in costs)


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1"])
def test_a_sharded_adapter_alone_takes_no_collective(four_ranks, daemon, client, layout):
    costs = four_ranks.run(push_sharded, daemon.socket, "lora", layout, "adapter")
    assert same(client.pull("m"), peft.get_peft_model_state_dict(adapted(*METHODS["lora"])))
    assert not any(cost.wire for cost in costs)


def refuse_a_trained_head(socket, layout):
    trainer = adapted(DENSE, lora())
    trainer.base_model.model.lm_head.requires_grad_(True)
    with rdmad.connect(socket) as client, raises(Invalid, "lm_head.weight", "modules_to_save"):
        client.push("m", LAYOUTS[layout](trainer), lora="adapter")


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1"])
def test_an_adapter_is_refused_if_more_is_trained(four_ranks, daemon, layout):
    four_ranks.run(refuse_a_trained_head, daemon.socket, layout)


def refuse_dora_by_columns(socket):
    with pytest.raises(rdmad.Error, match="whole rows"):
        push_sharded(socket, "dora", "columns", "merge")


def test_a_merge_that_needs_other_ranks_weights_is_refused(four_ranks, daemon, client):
    four_ranks.run(refuse_dora_by_columns, daemon.socket)
    assert client.versions("m") == []


def test_the_recipe(client):
    model = adapted(*METHODS["lora"])
    example("docs/trainers.md", "lora=").run(client=client, model=model, step=7, torch=torch)
    assert same(client.pull("adapter"), peft.get_peft_model_state_dict(model))
    assert same(client.pull("policy"), saved(model.merge_and_unload().bfloat16()))


def test_each_push_has_what_the_trainer_computes_with_at_that_moment(client):
    trainer = adapted(*METHODS["whole modules"])
    commit(client, trainer)
    train(trainer, 2)
    commit(client, trainer)
    assert_computes_as(client, DENSE, trainer)
    with trainer.disable_adapter():
        commit(client, trainer)
        assert_computes_as(client, DENSE, trainer)
    trainer.add_adapter("other", lora(target_modules=["k_proj"], init_lora_weights=False))
    trainer.set_adapter("other")
    commit(client, trainer)
    assert_computes_as(client, DENSE, trainer)


def test_an_adapter_on_one_of_two_tied_weights_parts_them(client):
    trainer = adapted(TIED, lora(target_modules=["embed_tokens"]))
    commit(client, trainer)
    assert_computes_as(client, TIED, trainer, tie_word_embeddings=False)
    assert '"tie_word_embeddings": false' in client.describe("m").metadata["config.json"]
    with raises(rdmad.Error, "lm_head.weight"):
        client.pull("m", build(TIED, 2))


def test_adapters_that_transformers_added_itself(client):
    trainer = build(DENSE, 1)
    trainer.add_adapter(lora(init_lora_weights=False))
    commit(client, trainer)
    assert_computes_as(client, DENSE, trainer)
    commit(client, trainer, lora="adapter")
    assert same(client.pull("m"), saved(trainer))


def test_a_model_that_is_not_of_transformers(client):
    base = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    server = copy.deepcopy(base)
    trainer = peft.get_peft_model(base, lora(target_modules=["0"], init_lora_weights=False))
    client.pull("m", server, version=commit(client, trainer))
    torch.testing.assert_close(server(torch.ones(4)), trainer(torch.ones(4)))


def test_what_would_serve_another_model_is_refused(client):
    with raises(Invalid, "no layer of PEFT's"):
        client.push("m", build(DENSE, 1), lora="adapter")
    with raises(Invalid, '"merge" or "adapter"'):
        client.push("m", adapted(DENSE, lora()), lora=True)
    with raises(Invalid, "give the module"):
        client.push("m", adapted(DENSE, lora()).state_dict(), lora="merge")

    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with raises(Invalid, "PROMPT_TUNING", "cannot be merged"):
        client.push("m", adapted(DENSE, prompts))

    trainer = adapted(DENSE, lora())
    trainer.base_model.model.model.norm.requires_grad_(True)
    with raises(Invalid, "model.norm.weight", "modules_to_save"):
        client.push("m", trainer, lora="adapter")
    weight = trainer.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
    weight.data = weight.data.to(torch.uint8)
    with raises(Invalid, "up_proj.weight", "quantised"):
        client.push("m", trainer)
    assert client.versions("m") == []

    commit(client, adapted(DENSE, lora()))
    with raises(rdmad.NotFoundError, "lora_A"):  # It would apply its adapter a second time.
        client.pull("m", adapted(DENSE, lora()))
