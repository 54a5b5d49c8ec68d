"""Each rank of a sharded transformers model pushes and pulls only what it holds."""

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from transformers.distributed import DistributedConfig

import rdmad
from tests.frameworks.trainers.architectures import (
    ARCHITECTURES,
    blocks_of,
    build,
    fsdp1,
    fsdp2,
    output,
    saved,
)
from tests.frameworks.trainers.shares import assert_shared, bytes_of, push_measured
from tests.frameworks.trainers.wire import Wire
from tests.python.fp8_reference import quantised
from tests.python.helpers import same

MOE = "Qwen3MoeForCausalLM"
GEMMA = "Gemma3ForConditionalGeneration"


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=set(blocks_of(model)).__contains__)
    return model


LAYOUTS = {
    "fsdp2": fsdp2,
    "hsdp": lambda model: fsdp2(model, (2, 2)),
    "fsdp2 by columns": lambda model: fsdp2(
        model, shard_placement_fn=lambda p: torch.distributed.tensor.Shard(p.ndim - 1)
    ),
    "fsdp2, compiled": lambda model: torch.compile(fsdp2(checkpointed(model)), backend="eager"),
    "fsdp1": fsdp1,
    "fsdp1, original": lambda model: fsdp1(model, use_orig_params=True),
}


def sync(socket, trainer, server):
    cost = push_measured(socket, trainer)
    with rdmad.connect(socket) as client, Wire() as wire:
        assert client.verify("m", server, 1)
        client.pull("m", server, version=1)
        assert client.verify("m", server, 1) == []
    assert wire.calls == 0
    return cost


def sync_sharded(socket, architecture, layout):
    trainer, server = (LAYOUTS[layout](build(architecture, seed)) for seed in (1, 2))
    is_quick = "compiled" not in layout
    if is_quick:
        output(server)  # This leaves the root gathered.
    cost = sync(socket, trainer, server)
    if is_quick:
        with Wire() as wire:
            assert same(output(server), output(trainer))
        assert wire.bytes > cost.snapshot  # So the wire does see FSDP's collectives.
    return cost


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [pytest.param(architecture, "fsdp2", marks=pytest.mark.short) for architecture in ARCHITECTURES]
    + [(architecture, layout) for architecture in (MOE, GEMMA) for layout in list(LAYOUTS)[1:]],
)
def test_each_rank_pushes_and_pulls_its_own_shards(
    four_ranks, daemon, client, architecture, layout
):
    costs = four_ranks.run(sync_sharded, daemon.socket, architecture, layout)
    expected = saved(build(architecture, 1))
    assert same(client.pull("m"), expected)
    assert_shared(costs, expected, most=0.55 if layout == "hsdp" else 0.34)
    assert not any(cost.wire for cost in costs)


def sync_parallel(socket, folders, sizes):
    trainer, server = (
        transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=DistributedConfig(**sizes)
        )
        for folder in folders
    )
    cost = sync(socket, trainer, server)
    held = sum(getattr(t, "_local_tensor", t).nbytes for t in trainer.state_dict().values())
    return cost, held, output(server)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tp_size": 4},
        {"tp_size": 2, "fsdp_size": 2},
        {"tp_size": 4, "ep_size": 4},
        {"tp_size": 2, "fsdp_size": 2, "ep_size": 2},
        {"fsdp_size": 4, "ep_size": 4},
        {"pp_size": 4},
    ],
    ids=str,
)
def test_transformers_own_parallelism(four_ranks, daemon, client, tmp_path, sizes):
    shape = {"num_experts": 8, "num_key_value_heads": 4, "vocab_size": 32, "num_hidden_layers": 4}
    models = {tmp_path / str(seed): build(MOE, seed, **shape) for seed in (1, 2)}
    for folder, model in models.items():
        model.save_pretrained(folder)
    results = four_ranks.run(sync_parallel, daemon.socket, list(models), sizes)
    trainer = models[tmp_path / "1"]
    assert same(client.pull("m"), saved(trainer))
    daemon.ctl("pull", "m", tmp_path / "pulled")
    assert same(output(type(trainer).from_pretrained(tmp_path / "pulled")), output(trainer))
    for cost, held, logits in results:
        assert cost.snapshot <= held < bytes_of(saved(trainer))
        assert cost.wire == 0
        torch.testing.assert_close(logits, output(trainer))


def push_fp8(socket, shape):
    model = fsdp2(build(MOE, 1, **shape))
    return push_measured(socket, model, dtype=torch.bfloat16, fp8={"*_proj.weight": "block"})


@pytest.mark.short
def test_fused_experts_in_block_fp8_open_with_their_scales(four_ranks, daemon, client, tmp_path):
    shape = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64}
    costs = four_ranks.run(push_fp8, daemon.socket, shape)
    trainer, expected = build(MOE, 1, **shape), {}
    for name, tensor in saved(trainer).items():
        is_quantised = name.endswith("_proj.weight")
        expected |= quantised(name, tensor) if is_quantised else {name: tensor.bfloat16()}
    assert same(client.pull("m"), expected)
    assert max(cost.wire for cost in costs) < 4096

    daemon.ctl("pull", "m", tmp_path / "pulled")
    opened = type(trainer).from_pretrained(tmp_path / "pulled")  # On a CPU, it dequantises.
    for name, tensor in trainer.state_dict().items():
        torch.testing.assert_close(opened.state_dict()[name].float(), tensor, rtol=0.08, atol=1e-3)
