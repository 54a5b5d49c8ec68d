"""Real Megatron-Core models on four gloo ranks. Their own forward pass is the oracle."""

import contextlib
import dataclasses
import importlib
import json
import multiprocessing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import rdmad
from tests.docs.examples import example
from tests.frameworks.trainers.megatron_models import (
    DEEPSEEK_V3,
    LLAMA,
    MINIMAX_M2,
    MIXTRAL,
    QWEN2,
    QWEN2_MOE,
    QWEN3,
    QWEN3_MOE,
    TOKENS,
)
from tests.frameworks.trainers.wire import Wire
from tests.python.helpers import raises, same, stored_bytes
from tests.python.ranks import Ranks

SIZE = 4
ON_A_RANK = "tests.frameworks.trainers.megatron_ranks"
NOT_IN_BRIDGE = {"mixtral", "qwen2_moe"}
TIED = {"tie_word_embeddings": True}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Forked from one process, so that Megatron is imported once and not four times."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([ON_A_RANK, __name__, "transformers.modeling_layers"])
    with mock.patch("multiprocessing.get_context", return_value=context):
        pool = Ranks(SIZE, tmp_path_factory.mktemp("megatron") / "store")
    with pool:
        yield pool


@pytest.fixture
def nodes(cluster):
    """One for each rank, so that a daemon's memory is that rank's snapshot."""
    return [cluster.node(f"rank{rank}", "--transports=tcp") for rank in range(SIZE)]


def megatron(*, with_bridge=False):
    """For a rank to call, before it builds a model."""
    module = importlib.import_module(ON_A_RANK)
    module.megatron_on_cpu.install_bridge(with_bridge)
    return module


def connect(sockets):
    return rdmad.connect(sockets[dist.get_rank()])


def sockets_of(nodes):
    return [node.socket for node in nodes]


def load(node, folder, version):
    node.ctl("pull", "policy", folder, "--version", version)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def assert_same_logits(model, expected):
    assert expected.std() > 0.5
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, expected, rtol=0, atol=2e-3)


def watch_bridge(is_installed):
    """Spies on the step that each of Bridge's mappings takes with its tensor."""
    if not is_installed:
        return contextlib.nullcontext(mock.Mock())
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping as Mapping

    step = Mapping.maybe_dequantize
    return mock.patch.object(Mapping, step.__name__, autospec=True, side_effect=step)


def push_by_the_recipe(model, sockets, with_bridge):
    mcore = megatron(with_bridge=with_bridge)
    chunks, hf_config = mcore.build(model), model.hf_config()
    with connect(sockets) as client:
        recipe = example("docs/trainers.md", "rdmad.megatron.shards")
        with Wire() as wire, watch_bridge(with_bridge) as bridge:
            recipe.run(rdmad=rdmad, client=client, step=1, chunks=chunks, hf_config=hf_config)
    assert bridge.called == (with_bridge and model.theirs["model_type"] not in NOT_IN_BRIDGE)
    held = sum(parameter.nbytes for chunk in chunks for parameter in chunk.parameters())
    return mcore.logits(chunks).numpy(), wire.calls, held


def check_round_trip(ranks, nodes, folder, model, *, with_bridge=False):
    results = ranks.run(push_by_the_recipe, model, sockets_of(nodes), with_bridge)
    logits, calls, held = zip(*results, strict=True)
    snapshots = [node.ctl("status")["memory"]["used_bytes"] for node in nodes]
    served = load(nodes[0], folder, 1)
    assert_same_logits(served, torch.from_numpy(logits[0]))

    assert calls == (0,) * SIZE
    whole = sum(t.nbytes for t in {t.data_ptr(): t for t in served.state_dict().values()}.values())
    assert stored_bytes(nodes[0]) == whole
    slack = 24 * 1024  # For alignment, which counts in so small a model.
    assert all(0 < used <= own + slack for used, own in zip(snapshots, held, strict=True))
    return [used / whole for used in snapshots]


def case(name, model, *marks):
    return pytest.param(model, id=name, marks=marks)


MODELS = [
    case("qwen3-tp2-pp2", QWEN3.on(tp=2, pp=2), pytest.mark.short),
    case("qwen3_moe-ep2-dp2", QWEN3_MOE.on(ep=2), pytest.mark.short),
    case("deepseek-tp2-ep2-etp1", DEEPSEEK_V3.on(tp=2, ep=2, etp=1), pytest.mark.short),
    case("qwen2-tp2-pp2-vpp2-tied", QWEN2.but(TIED).on(tp=2, pp=2, vpp=2), pytest.mark.short),
    case("llama-dp4-tied", LLAMA.but(TIED)),
    case("llama-tp2-dp2", LLAMA.on(tp=2)),
    case("llama-pp4", LLAMA.on(pp=4)),
    case("qwen2-tp4-2-groups", QWEN2.but({"num_key_value_heads": 2}, num_query_groups=2).on(tp=4)),
    case("qwen3-tp4-1-group", QWEN3.but({"num_key_value_heads": 1}, num_query_groups=1).on(tp=4)),
    case("a-rank-of-only-padding", dataclasses.replace(LLAMA.on(tp=4), padded_vocabulary=256)),
    case("mixtral-pp2-ep2", MIXTRAL.on(pp=2, ep=2)),
    case("mixtral-tp2-ep2-etp2", MIXTRAL.on(tp=2, ep=2)),
    case("qwen2_moe-tp2-ep4-etp1", QWEN2_MOE.on(tp=2, ep=4, etp=1)),
    case("deepseek-no-q-lora", DEEPSEEK_V3.but({"q_lora_rank": None}, q_lora_rank=None).on(tp=2)),
    case("engine-qwen3-tp2-pp2", QWEN3.with_engine_layers().on(tp=2, pp=2)),
    case("engine-deepseek-tp2-ep2", DEEPSEEK_V3.with_engine_layers().on(tp=2, ep=2)),
    case(
        "engine-fused-down-projections",
        DEEPSEEK_V3.with_engine_layers(mla_down_proj_fusion=True).on(tp=2),
    ),
    case(
        "engine-gate-and-up-in-blocks",
        QWEN3_MOE.with_engine_layers(moe_mlp_glu_interleave_size=4).on(tp=2, ep=2),
    ),
    case(
        "engine-one-grouped-tensor",
        QWEN3_MOE.with_engine_layers(moe_single_grouped_weight=True).on(tp=2, ep=2),
    ),
]


@pytest.mark.parametrize("model", MODELS)
def test_transformers_gives_megatrons_logits(ranks, nodes, tmp_path, model):
    shares = check_round_trip(ranks, nodes, tmp_path / "out", model)
    assert max(shares) < 1.4 / SIZE


@pytest.mark.parametrize("model", [case(each.id, *each.values) for each in MODELS])
def test_so_it_does_with_bridges_mappings(ranks, nodes, tmp_path, model):
    shares = check_round_trip(ranks, nodes, tmp_path / "out", model, with_bridge=True)
    assert max(shares) < 1.4 / SIZE


@pytest.mark.parametrize(
    "layout",
    [
        {"num_layers_in_first_pipeline_stage": 1},
        {"pipeline_model_parallel_layout": "Et|t|tt|L", "virtual_pipeline_model_parallel_size": 2},
    ],
    ids=["short-first-stage", "a-chunk-with-no-layer"],
)
def test_uneven_pipeline_stages(ranks, nodes, tmp_path, layout):
    check_round_trip(ranks, nodes, tmp_path / "out", QWEN3.but(TIED).on(tp=2, pp=2).but(**layout))


def test_bridge_brings_architectures_with_mappings_of_their_own(ranks, nodes, tmp_path):
    check_round_trip(ranks, nodes, tmp_path / "out", MINIMAX_M2.on(tp=2, ep=2), with_bridge=True)


def push_steps(model, sockets):
    """One source, while the model's memory moves into its wrappers and its values change."""
    mcore = megatron()
    chunks = mcore.build(model)
    source = rdmad.megatron.shards(chunks, model.hf_config())
    with connect(sockets) as client:
        client.push("policy", source, version=1).wait_committed()
        wrapped = mcore.wrap(chunks, use_distributed_optimizer=True)
        mcore.randomise(chunks, step=2)
        stale = client.verify("policy", source, 1)
        client.push("policy", source, version=2).wait_committed()
        again = rdmad.megatron.shards(wrapped, model.hf_config())
        differing = client.verify("policy", again, 2)
        dist.barrier()
    return mcore.logits(chunks).numpy(), stale, differing


def test_a_kept_source_follows_the_model(ranks, nodes):
    model = QWEN3_MOE.on(pp=2, vpp=2, ep=2)
    results = ranks.run(push_steps, model, sockets_of(nodes))
    assert all(stale and not differing for _, stale, differing in results)
    served = transformers.AutoModelForCausalLM.from_config(model.hf_config())
    with rdmad.connect(nodes[0].socket) as client:
        client.pull("policy", into=served, version=2)
    assert_same_logits(served, torch.from_numpy(results[0][0]))


def push_as(model, sockets, name, options=None, **changes):
    mcore = megatron()
    chunks, hf_config = mcore.build(model), model.hf_config()
    hf_config.update(changes)
    source = rdmad.megatron.shards(
        mcore.wrap(chunks) if chunks[0].config.bf16 else chunks, hf_config
    )
    with connect(sockets) as client:
        client.push(name, source, version=1, **options or {}).wait_committed()


def test_context_parallel_ranks_are_replicas(ranks, nodes):
    ranks.run(push_as, QWEN3_MOE.on(tp=2, ep=2, etp=1), sockets_of(nodes), "plain")
    ranks.run(push_as, QWEN3_MOE.on(tp=2, ep=2, etp=1, cp=2), sockets_of(nodes), "policy")
    assert len({version["bytes"] for version in nodes[0].ctl("ls")["versions"]}) == 1
    with rdmad.connect(nodes[0].socket) as client:
        assert same(client.pull("policy", version=1), client.pull("plain", version=1))


def push_in_pairs(model, sockets):
    """As two models of two ranks each."""
    (chunk,) = megatron().build(model)
    chunk.pg_collection.dp_cp = chunk.pg_collection.cp
    name, source = f"pair{dist.get_rank() // 2}", rdmad.megatron.shards(chunk, model.hf_config())
    with connect(sockets) as client:
        client.push(name, source, version=1).wait_committed()


def test_a_model_may_have_only_some_of_the_jobs_ranks(ranks, nodes):
    ranks.run(push_in_pairs, LLAMA.on(tp=2), sockets_of(nodes))
    versions = {v["model"]: v["nodes"] for v in nodes[0].ctl("ls")["versions"]}
    assert versions == {"pair0": ["rank0", "rank1"], "pair1": ["rank2", "rank3"]}


def test_block_fp8_equals_that_of_the_whole_weights(ranks, nodes):
    """Ranks and KV groups both cut through the blocks."""
    model, options = QWEN3_MOE.on(tp=2, ep=2, etp=1), {"fp8": {"*_proj.weight": "block"}}
    ranks.run(push_as, model, sockets_of(nodes), "plain")
    ranks.run(push_as, model, sockets_of(nodes), "policy", options)
    with rdmad.connect(nodes[0].socket) as client:
        whole = dict(client.pull("plain", version=1))
        client.push("whole", whole, version=1, **options).wait_committed()
        assert same(client.pull("policy", version=1), client.pull("whole", version=1))


def push_halved(model, sockets):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    push_as(model, sockets, "policy", {"dtype": torch.bfloat16}, quantization_config=fp8)


@pytest.mark.parametrize("bf16", [False, True], ids=["cast", "Float16Module"])
def test_bf16_keeps_the_routers_bias_in_fp32(ranks, nodes, bf16):
    model = DEEPSEEK_V3.on(tp=2, ep=2).but(bf16=bf16)
    ranks.run(push_halved, model, sockets_of(nodes))
    with rdmad.connect(nodes[0].socket) as client:
        contents = client.describe("policy", version=1)
    dtypes = {name: dtype for name, (dtype, _) in contents.tensors.items()}
    assert dtypes["model.layers.1.mlp.gate.e_score_correction_bias"] == "F32"
    assert dtypes["model.layers.1.mlp.experts.3.up_proj.weight"] == "BF16"
    config = json.loads(contents.metadata["config.json"])
    assert config["dtype"] == "bfloat16"
    assert "quantization_config" not in config


def push_after_an_overlapped_step(model, sockets):
    """Each replica updates its own part of the buffers, as the distributed optimizer does."""
    mcore = megatron()
    chunks, hf_config = mcore.build(model), model.hf_config()
    (ddp,) = mcore.wrap(chunks, use_distributed_optimizer=True, overlap_param_gather=True)
    ddp.start_param_sync(force_sync=True)
    source = rdmad.megatron.shards(ddp, hf_config)
    source.look()
    ddp.finish_grad_sync()
    for bucket in ddp.buffers[0].buckets:
        bucket.param_data.chunk(SIZE)[dist.get_rank()].mul_(1.1)
    with connect(sockets) as client:
        with raises(rdmad.FailedPreconditionError, "start_param_sync(force_sync=True)"):
            client.push("policy", source, version=1)
        with raises(rdmad.InvalidArgumentError, "give the chunks with that wrapper"):
            client.push("policy", rdmad.megatron.shards(chunks, hf_config), version=1)
        ddp.start_param_sync(force_sync=True)
        client.push("policy", source, version=1).wait_committed()
    return mcore.logits(chunks).numpy()


def test_parameters_that_are_not_gathered_yet_are_refused(ranks, nodes, tmp_path):
    logits = ranks.run(push_after_an_overlapped_step, LLAMA, sockets_of(nodes))
    assert_same_logits(load(nodes[0], tmp_path / "out", 1), torch.from_numpy(logits[0]))


def complaint(model, spoil=None, leave_out=(), with_bridge=False):
    chunks = megatron(with_bridge=with_bridge).build(model)
    given = (spoil and spoil(chunks)) or chunks
    try:
        rdmad.megatron.shards(given, model.hf_config(), leave_out=leave_out).look()
    except rdmad.InvalidArgumentError as error:
        return str(error)
    return ""


def add_a_value_head(chunks):
    chunks[0].value_head = torch.nn.Linear(4, 1)


def add_an_adapter(chunks):
    attention = chunks[0].decoder.layers[0].self_attention
    attention.linear_proj = torch.nn.ModuleDict({"to_wrap": attention.linear_proj})


def quantise(chunks):
    weight = chunks[0].decoder.layers[0].mlp.linear_fc2.weight
    weight.__class__ = type("Float8Tensor", (torch.nn.Parameter,), {})


def offload(chunks):
    chunks[0].decoder.layers[0].self_attention.linear_qkv.weight.untyped_storage().resize_(0)


def add_a_second_norm(chunks):
    qkv = chunks[0].decoder.layers[0].self_attention.linear_qkv
    qkv.layer_norm_weight = torch.nn.Parameter(torch.ones(qkv.input_size))


def keep_one_chunk(chunks):
    return chunks[:1]


def give_the_decoder(chunks):
    return chunks[0].decoder


GEMMA = {"model_type": "gemma"}
REFUSALS = [
    (LLAMA.but({"num_hidden_layers": 5}), None, "num_layers is 4"),
    (LLAMA.but({"intermediate_size": 48}).on(tp=2), None, "shape (96, 64)"),
    (LLAMA.but({"vocab_size": 200}), None, "shape (128, 64)"),
    (LLAMA.but({"num_attention_heads": 4, "head_dim": 16}), None, "num_attention_heads is 8"),
    (
        LLAMA.but({"model_type": "qwen2"}),
        None,
        "_proj.bias' and 11 more",
    ),
    (QWEN2.but({"model_type": "llama"}), None, "linear_qkv.bias' has no place"),
    (MIXTRAL.but({"num_local_experts": 8}).on(ep=2), None, "num_moe_experts is 4"),
    (LLAMA.but(rotary_interleaved=True), None, "rotary_interleaved is True"),
    (LLAMA.but({"model_type": "helium"}), None, "rotary_interleaved is False"),
    (DEEPSEEK_V3.but({"rope_interleave": False}), None, "rope_interleave"),
    (LLAMA.with_engine_layers(layernorm_zero_centered_gamma=True), None, "gamma is True"),
    (LLAMA.but(GEMMA), None, "gamma is False"),
    (LLAMA.but(attention_output_gate=True), None, "attention_output_gate"),
    (LLAMA.with_engine_layers(fp8_param=True), None, "fp8_param"),
    (LLAMA, quantise, "is a Float8Tensor"),
    (LLAMA, offload, "memory freed"),
    (LLAMA, add_a_value_head, "'value_head.weight' has no place"),
    (LLAMA.but(mtp_num_layers=1), None, 'leave_out=["mtp.*"]'),
    (LLAMA, add_a_second_norm, "would both be"),
    (LLAMA, add_an_adapter, "adapters are not supported"),
    (LLAMA.on(pp=2, vpp=2), keep_one_chunk, "2 virtual-pipeline chunks"),
    (LLAMA, give_the_decoder, "a TransformerBlock was given"),
]


@pytest.mark.parametrize(("model", "spoil", "phrase"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_what_would_be_wrong_is_refused(ranks, model, spoil, phrase):
    for message in ranks.run(complaint, model, spoil):
        assert phrase in message


def test_only_what_the_checkpoint_lacks_may_be_left_out(ranks):
    assert ranks.run(complaint, LLAMA, add_a_value_head, ["value_head.*"]) == [""] * SIZE
    *first, last = ranks.run(complaint, LLAMA.on(pp=4), None, ["output_layer.*"])
    assert first == [""] * 3
    assert "nothing for 'lm_head.weight'" in last


def test_a_bridge_that_stacks_experts_is_refused(ranks):
    for message in ranks.run(complaint, MIXTRAL.but({"model_type": "gpt_oss"}), None, (), True):
        assert "stacks all experts" in message


def look_with_other_configs(model):
    chunks, hf_config = megatron().build(model), model.hf_config()
    with raises(rdmad.InvalidArgumentError, "of type dict", "AutoConfig"):
        rdmad.megatron.shards(chunks, hf_config.to_dict())
    with torch.device("meta"):
        twin = transformers.AutoModelForCausalLM.from_config(hf_config)
    looks = [rdmad.megatron.shards(chunks, given).look() for given in (hf_config, twin)]
    assert looks[0].outline == looks[1].outline
    assert looks[0].tensors.keys() == looks[1].tensors.keys() == looks[0].outline.shapes.keys()


def test_a_meta_model_may_stand_for_its_configuration(ranks):
    ranks.run(look_with_other_configs, LLAMA)


def push_without_mtp(model, sockets):
    mcore = megatron()
    chunks = mcore.build(model)
    source = rdmad.megatron.shards(chunks, model.hf_config(), leave_out=["mtp.*"])
    with connect(sockets) as client:
        client.push("policy", source, version=1).wait_committed()
    return mcore.logits(chunks).numpy()


def test_mtp_layers_may_be_left_out(ranks, nodes, tmp_path):
    """Their stage has a second copy of the embedding."""
    model = QWEN3.but(mtp_num_layers=1).on(tp=2, pp=2)
    logits = ranks.run(push_without_mtp, model, sockets_of(nodes))
    assert_same_logits(load(nodes[0], tmp_path / "out", 1), torch.from_numpy(logits[0]))


def test_settings_that_the_checkpoint_shares_are_accepted(ranks, nodes, tmp_path):
    interleaved = LLAMA.but({"model_type": "helium"}, rotary_interleaved=True).on(tp=2)
    check_round_trip(ranks, nodes, tmp_path / "out", interleaved)
    zero_centred = LLAMA.but(GEMMA).with_engine_layers(layernorm_zero_centered_gamma=True)
    assert ranks.run(complaint, zero_centred) == [""] * SIZE


def split_by_hand(model):
    (chunk,) = megatron().build(model)
    qkv = chunk.decoder.layers[0].self_attention.linear_qkv
    for fused in (qkv.weight, qkv.bias, qkv.weight[:]):
        with raises(rdmad.InvalidArgumentError, "rdmad.megatron.shards"):
            rdmad.split_qkv(fused, ("q", "k", "v"), heads=8, kv_heads=4)


@pytest.mark.short
def test_split_qkv_refuses_megatrons_parameters(ranks):
    ranks.run(split_by_hand, QWEN2)
