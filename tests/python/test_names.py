"""CURRENT: a reader whose names differ from the trainer's gets its weights, or an error."""

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import rdmad
from tests.python.fp8_reference import quantised
from tests.python.helpers import commit, raises, same

TOKENS = torch.arange(5)


class Tiny(torch.nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed = torch.nn.Embedding(6, 4)
        self.block = torch.nn.Linear(4, 4)
        self.head = torch.nn.Linear(4, 6, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


def agree(one, other):
    return torch.equal(one(TOKENS), other(TOKENS))


def without(model, name):
    return {key: value for key, value in model.state_dict().items() if key != name}


def install(client, how, into):
    if how == "subscribe":
        with client.subscribe("m", into) as updates:
            return updates.wait(30).install()
    if how == "stage":
        with client.stage("m", into) as staged:
            return staged.install()
    return client.pull("m", into, strict=how == "pull")


@pytest.mark.parametrize("how", ["pull", "lenient", "stage", "subscribe"])
@pytest.mark.parametrize("left_out", ["embed.weight", "head.weight"])
def test_a_tied_reader_needs_only_one_of_its_names(clients, how, left_out):
    reader, pusher = clients
    trainer, server = Tiny(tied=True), Tiny(tied=True)
    version = commit(pusher, without(trainer, left_out))
    assert {"embed.weight", "head.weight"} < set(reader.verify("m", server.state_dict(), version))
    report = install(reader, how, server.state_dict())
    assert (report.missing, report.unread) == ([], [])
    assert agree(trainer, server)
    assert reader.verify("m", server.state_dict()) == []
    with raises(rdmad.NotFoundError, f"no tensor '{left_out}'"):
        reader.pull("m", Tiny().state_dict())


def test_a_reader_that_was_untied_since_it_staged_is_refused(client):  # WHOLE
    trainer, server = Tiny(tied=True), Tiny(tied=True)
    commit(client, without(trainer, "head.weight"))
    with client.stage("m", server.state_dict()) as staged:
        assert same(staged.tensors()["head.weight"], trainer.embed.weight)
        untied = Tiny()
        before = untied(TOKENS)
        with raises(rdmad.InvalidArgumentError, "'head.weight'", "no longer tied"):
            staged.install(untied.state_dict())
        assert torch.equal(untied(TOKENS), before)
        moved = Tiny(tied=True)
        staged.install(moved.state_dict())
    assert agree(trainer, moved)


@pytest.mark.parametrize("spans", [[(0, 4)], [(0, 1), (3, 6)], [(6, 6)]], ids=str)
def test_each_rank_of_a_tied_reader_gets_its_shards(client, spans):
    whole, held = torch.randn(6, 4), torch.zeros(6, 4)
    commit(client, {"embed": whole})
    shards = [rdmad.Shard(held[a:b], whole.shape, (a, 0)) for a, b in spans]
    assert client.pull("m", {"embed": shards, "head": shards}).missing == []
    assert all(torch.equal(held[a:b], whole[a:b]) for a, b in spans)
    assert client.verify("m", {"embed": shards, "head": shards}) == []


def test_a_name_that_is_only_partly_tied_borrows_nothing(client):
    commit(client, {"embed": torch.ones(4)})
    tied, one, other = (rdmad.Shard(torch.zeros(2), (4,), (at,)) for at in (0, 2, 2))
    with raises(rdmad.NotFoundError, "no tensor 'head'"):
        client.pull("m", {"embed": [tied, one], "head": [tied, other]})


def test_a_tied_fp8_weight_brings_its_scales_through_a_wrapper(client):
    whole = torch.randn(256, 128)
    commit(client, {"module.embed": whole}, fp8="block")
    expected = quantised("embed", whole) | quantised("head", whole)
    into = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    into["head"] = into["embed"]
    client.pull("m", into)
    assert same(into, expected)


def wrapped(model):
    """Returns the state of a model that computes with the same parameters."""
    outer = Tiny()
    outer.embed, outer.block, outer.head = model.embed, checkpoint_wrapper(model.block), model.head
    return dict(torch.compile(torch.nn.DataParallel(outer)).named_parameters())


@pytest.mark.parametrize("side", ["trainer", "server"])
def test_wrappers_on_either_side(client, side):
    trainer, server = Tiny(), Tiny()
    commit(client, wrapped(trainer) if side == "trainer" else trainer.state_dict())
    into = wrapped(server) if side == "server" else server.state_dict()
    assert client.verify("m", into) == list(into)
    assert client.pull("m", into).unread == []
    assert agree(trainer, server)
    assert client.verify("m", into) == []


def test_diff_follows_a_tensor_into_a_wrapper(client, daemon):
    one, zero = torch.ones(2), torch.zeros(2)
    commit(client, {"a": one, "b": one.clone(), "c": zero})
    commit(client, {"module.a": one, "module.b": zero, "module.c": one + 1, "_orig_mod.c": one + 2})
    found = daemon.ctl("diff", "m", 1, 2)
    assert (found["unchanged"], found["changed"]) == (["module.a"], ["module.b"])
    assert (found["added"], found["removed"]) == (["_orig_mod.c", "module.c"], ["c"])


class LowRank(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.lora_A = torch.nn.Parameter(torch.randn(2, 4))
        self.lora_B = torch.nn.Parameter(torch.randn(4, 2))

    def merged(self):
        return self.weight + self.lora_B @ self.lora_A

    def forward(self, x):
        return torch.nn.functional.linear(x, self.merged(), self.bias)


def test_adapters_are_merged_or_read_or_knowingly_left(client):
    trainer, server = Tiny(), Tiny()
    trainer.block = LowRank()
    commit(client, trainer.state_dict())
    for how in ("pull", "subscribe"):
        with raises(rdmad.InvalidArgumentError, "'block.weight'", "'block.lora_A'", "Merge"):
            install(client, how, server.state_dict())
    assert install(client, "lenient", server.state_dict()).unread == [
        "block.lora_A",
        "block.lora_B",
    ]
    assert not agree(trainer, server)

    plain = {name: trainer.state_dict()[name] for name in server.state_dict()}
    commit(client, plain | {"block.weight": trainer.block.merged().detach()})
    client.pull("m", server.state_dict())
    assert agree(trainer, server)


def test_the_advised_dtype_mends_the_error(client):
    trainer, server = Tiny(), Tiny().bfloat16()
    commit(client, trainer.state_dict())
    with raises(rdmad.InvalidArgumentError, 'dtype="bf16"'):
        client.pull("m", server.state_dict())
    commit(client, trainer.state_dict(), dtype="bf16")
    client.pull("m", server.state_dict())
    assert agree(trainer.bfloat16(), server)


def test_the_advised_split_mends_fused_experts(client):
    sizes = {"vocab_size": 8, "hidden_size": 8, "moe_intermediate_size": 4, "num_hidden_layers": 1}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 3}
    config = transformers.Qwen3MoeConfig(**sizes, **counts, num_experts_per_tok=2)
    trainer, server = (transformers.Qwen3MoeForCausalLM(config) for _ in range(2))

    def split(model):
        state, at = model.state_dict(), "model.layers.0.mlp.experts."
        halves = (at + "{}.gate_proj.weight", at + "{}.up_proj.weight")
        state |= rdmad.split_experts(state.pop(at + "gate_up_proj"), halves)
        return state | rdmad.split_experts(state.pop(at + "down_proj"), at + "{}.down_proj.weight")

    commit(client, trainer.state_dict())
    with raises(rdmad.NotFoundError, "Push the views that rdmad.split_experts"):
        client.pull("m", split(server))
    commit(client, split(trainer))
    with raises(rdmad.NotFoundError, "Pull into the views that rdmad.split_experts"):
        client.pull("m", server.state_dict())
    client.pull("m", split(server))
    assert torch.equal(trainer(TOKENS[None]).logits, server(TOKENS[None]).logits)
