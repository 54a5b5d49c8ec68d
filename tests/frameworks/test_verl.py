"""verl's own actors, manager and vLLM servers, under Ray: two ranks to two ranks."""

import itertools

import pytest
import torch

from tests.docs.examples import example
from tests.frameworks.checkpoints import weights
from tests.frameworks.verl_on_cpu import Driver, probes
from tests.frameworks.verl_on_cpu.checks import MARKS, assert_serves_the_actors, lora
from tests.python.fp8_reference import quantised
from tests.python.helpers import same
from tests.system.helpers import eventually

pytestmark = MARKS

RECIPE = example("docs/trainers.md", "actor_rollout_ref", "sh").text.replace("\\\n", " ").split()
RELEASED = [
    "actor_rollout_ref.rollout.checkpoint_engine.backend=rdmad",
    "actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=rdmad.verl",
    "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.rdmad.model=mine",
    "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.rdmad.timeout=200",
]
MEGATRON = [
    "model_engine=megatron",
    "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2",
    *RECIPE,
]
TP1 = "rollout.tensor_model_parallel_size=1"
STRATEGIES = ["fsdp", "fsdp2"]


@pytest.fixture(scope="module")
def job():
    with Driver("vllm") as driver:
        yield driver


@pytest.fixture(scope="class")
def _one_replica(job, checkpoints):
    job.remove_replicas()
    job.configure(checkpoints("qwen3", 0), RECIPE)
    job.add_replica()


@pytest.fixture
def start(job, checkpoints):
    """Starts a job that needs a server of its own."""

    def start(*settings, model="qwen3"):
        job.remove_replicas()
        job.configure(checkpoints(model, 0), RECIPE, settings)
        job.add_replica()

    return start


def _served(job):
    ranks = job.on_server("on_ranks", probes.vllm_state)
    return {(rank, name): held[name] for rank, held in enumerate(ranks) for name in held}


def _assert_holds_what_verl_gathers(job, path, before):
    """vLLM's own loader then changes no bit. Returns what is served."""
    served = _served(job)
    assert not [key for key in served if served[key] == before[key]]
    job.on_actors(probes.gather, path)
    job.on_server("on_ranks", probes.vllm_load, str(path))
    assert _served(job) == served
    return served


def _sent(job):
    return [daemon.bytes_sent() for daemon in job.actor_daemons]


def _sync_shard_to_shard(job, global_steps, model="qwen3"):
    """Each rank on either side has about half, and nothing else carries any."""
    whole = sum(tensor.nbytes for tensor in weights(model, 0).values())  # In bfloat16.
    before = _sent(job)
    job.on_actors(probes.watch_wire)
    try:
        assert job.sync(global_steps)["warnings"] == []
    finally:
        collectives = job.on_actors(probes.read_wire)
    assert max(collectives) < whole / 1000
    sent = [now - then for now, then in zip(_sent(job), before, strict=True)]
    newest = max(job.rollout_daemon.ctl("ls")["versions"], key=lambda v: -v["age_seconds"])
    assert newest["bytes"] == whole
    # The ranks were asked as generation was about to be stopped.
    for share in (*sent, *job.on_server("last_stop")["staged_bytes"]):
        assert 0.49 * whole < share < 0.52 * whole


@pytest.mark.usefixtures("_one_replica")
class TestOneServer:
    @pytest.mark.parametrize("strategy", STRATEGIES)
    @pytest.mark.parametrize("offload", ["false", "true"])
    def test_fsdp_goes_shard_to_shard(self, job, checkpoints, tmp_path, strategy, offload):
        settings = f"actor.strategy={strategy}", f"actor.fsdp_config.param_offload={offload}"
        job.configure(checkpoints("qwen3", 1), RELEASED if offload == "true" else RECIPE, settings)
        served = _served(job)
        for global_steps, label in [(5, 5), (5, 5), (None, 5), (2, 2)]:
            job.on_actors(probes.train)
            _sync_shard_to_shard(job, global_steps)
            assert assert_serves_the_actors(job)["extra_fields"]["global_steps"] == label
            served = _assert_holds_what_verl_gathers(job, tmp_path / "whole.pt", served)

    def test_an_answer_that_is_cut_short_has_the_step_that_made_it(self, job, checkpoints):
        job.configure(checkpoints("qwen3", 2), RECIPE, ["actor.strategy=fsdp2"])
        job.sync(1)
        job.on_actors(probes.train)
        job.begin_answer(400)
        eventually(lambda: job.on_server("count_running"), 60)
        job.sync(2)
        answer = job.end_answer()
        assert (answer["stop_reason"], answer["extra_fields"]["global_steps"]) == ("aborted", 1)
        assert assert_serves_the_actors(job)["extra_fields"]["global_steps"] == 2

    def test_a_refusal_stops_no_answer(self, job, checkpoints):
        job.configure(checkpoints("qwen3", 3), RECIPE, ["actor.strategy=fsdp2"])
        job.sync(1)
        served, answer = _served(job), job.answer()
        job.configure(checkpoints("qwen3-moe", 0), RECIPE, ["actor.strategy=fsdp2"])
        with pytest.raises(AssertionError, match=r"cannot take the new weights.*gather=true"):
            job.sync(2)
        again = job.answer()
        assert (again["token_ids"], again["extra_fields"]["global_steps"]) == (
            answer["token_ids"],
            1,
        )
        assert _served(job) == served

    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_lora_is_merged_at_every_step(self, job, checkpoints, strategy):
        settings = f"actor.strategy={strategy}", *lora(merge=True)
        job.configure(checkpoints("qwen3", 0), RECIPE, settings)
        for step in range(2):
            job.on_actors(probes.train)
            assert job.sync(step)["warnings"] == []
            assert_serves_the_actors(job)

    def test_another_engine_is_gathered_and_still_fetched_in_slices(self, job, checkpoints):
        job.configure(checkpoints("qwen3", 1), RECIPE, ["actor.strategy=fsdp2"])
        job.on_actors(probes.call_it_another_engine)
        before = _sent(job)
        job.sync(1)
        assert_serves_the_actors(job)
        first, second = (now - then for now, then in zip(_sent(job), before, strict=True))
        assert second == 0 < max(job.on_server("last_stop")["staged_bytes"]) < 0.52 * first

    def test_so_is_a_megatron_model_that_rdmad_cannot_map(self, job, checkpoints, tmp_path):
        job.configure(checkpoints("qwen3", 0), MEGATRON)
        torch.save(weights("qwen3", 3), tmp_path / "whole.pt")
        job.on_actors(probes.on_megatron, "add_stray_parameter", tmp_path / "whole.pt")
        before = _served(job)
        job.sync(1)
        _assert_holds_what_verl_gathers(job, tmp_path / "again.pt", before)

    @pytest.mark.parametrize("offload", ["false", "true"])
    def test_megatron_goes_shard_to_shard(self, job, checkpoints, offload):
        job.configure(
            checkpoints("qwen3", 0), MEGATRON, [f"actor.megatron.param_offload={offload}"]
        )
        for step in range(2):
            job.on_actors(probes.on_megatron, "randomise", step)
            _sync_shard_to_shard(job, step)
            resident = job.on_actors(probes.on_megatron, "resident_bytes")
            assert any(resident) == (offload == "false")
            assert_serves_the_actors(job, probes.on_megatron, "logprobs")


def test_an_adapter_goes_alone_and_is_swapped_at_every_step(job, start, checkpoints):
    # On a CPU, vLLM 0.24 gathers an adapter's products even where they are not sharded.
    start("actor.strategy=fsdp", "++model.lora.fully_sharded_loras=true", *lora(merge=False))
    whole = sum(tensor.nbytes for tensor in weights("qwen3", 0).values())
    for step in range(4):
        if step == 2:  # Its versions start from 1 again.
            job.configure(
                checkpoints("qwen3", 0), RECIPE, ["actor.strategy=fsdp2", *lora(merge=False)]
            )
        job.on_actors(probes.train)
        before = sum(_sent(job))
        job.sync(step)
        assert 0 < sum(_sent(job)) - before < whole / 10
        assert assert_serves_the_actors(job)["extra_fields"]["global_steps"] == step


def test_experts_get_the_checkpoints_names_and_a_routers_bias_stays_in_fp32(job, start, tmp_path):
    start("actor.strategy=fsdp2", "rollout.expert_parallel_size=2", model="deepseek-v3")
    before = _served(job)
    job.sync(0)
    _assert_holds_what_verl_gathers(job, tmp_path / "whole.pt", before)


def test_a_rollout_in_fp8_is_sent_fp8(job, start, tmp_path):
    start("actor.strategy=fsdp2", "rollout.quantization=fp8")
    layers = {  # Each one's parts, and the dimension that the ranks divide.
        "self_attn.qkv_proj": (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], 0),
        "self_attn.o_proj": (["self_attn.o_proj"], 1),
        "mlp.gate_up_proj": (["mlp.gate_proj", "mlp.up_proj"], 0),
        "mlp.down_proj": (["mlp.down_proj"], 1),
    }
    for step in range(2):
        job.on_actors(probes.train)
        assert job.sync(step)["warnings"] == []
        job.on_actors(probes.gather, tmp_path / "whole.pt")
        job.on_server("on_ranks", probes.vllm_save, str(tmp_path))
        whole = torch.load(tmp_path / "whole.pt")
        for name in [name for name in whole if name.endswith("_proj.weight")]:
            whole |= quantised(name, whole[name])
        for rank, index, kind in itertools.product((0, 1), (0, 1), ("weight", "weight_scale_inv")):
            served, prefix = torch.load(tmp_path / f"{rank}.pt"), f"model.layers.{index}"
            for layer, (parts, dim) in layers.items():
                own = [whole[f"{prefix}.{part}.{kind}"].chunk(2, dim)[rank] for part in parts]
                assert same(served[f"{prefix}.{layer}.{kind}"], torch.cat(own))


def test_replicas_come_and_go(job, start):
    start("actor.strategy=fsdp2", TP1)
    job.sync(1)
    job.add_replica()
    for step in (2, 3):
        job.on_actors(probes.train)
        job.sync(step)
        assert assert_serves_the_actors(job)["extra_fields"]["global_steps"] == step
        job.remove_replicas(1)
    assert job.sync(4)["warnings"] == []


def test_the_gathering_path_uses_verls_own_loader(job, start):
    start("actor.strategy=fsdp2", "+rollout.checkpoint_engine.engine_kwargs.rdmad.gather=true")
    whole = sum(tensor.nbytes for tensor in weights("qwen3", 0).values())
    for step in range(2):
        job.on_actors(probes.train)
        job.on_actors(probes.watch_wire)
        assert job.sync(step)["warnings"] == []
        assert min(job.on_actors(probes.read_wire)) > whole  # So the wire does see a gather.
        assert job.on_server("last_stop")["staged_bytes"] == [None, None]
        assert assert_serves_the_actors(job)["extra_fields"]["global_steps"] == step
