"""verl's own actors, manager and vLLM servers, under Ray: two ranks to two ranks."""

import pytest
import torch

from tests.frameworks.checkpoints import weights
from tests.frameworks.recipes import recipe
from tests.frameworks.verl_on_cpu import Driver, probes
from tests.frameworks.verl_on_cpu.checks import assert_serves_the_actors, lora
from tests.python.fp8_reference import quantised
from tests.system.helpers import eventually

pytestmark = pytest.mark.timeout(900)

RECIPE = recipe("verl").replace("\\\n", " ").split()
RELEASED = [
    "actor_rollout_ref.rollout.checkpoint_engine.backend=rdmad",
    "actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=rdmad.verl",
    "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.rdmad.model=mine",
    "+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.rdmad.timeout=200",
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


def _assert_holds_what_verl_gathers(job, path, before, convert=dict):
    """vLLM's own loader then changes no bit. Returns what is served."""
    served = _served(job)
    assert not [key for key in served if served[key] == before[key]]
    job.on_actors(probes.gather, path)
    torch.save(convert(torch.load(path)), path)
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
    assert job.sync(global_steps)["warnings"] == []
    assert max(job.on_actors(probes.read_wire)) < whole / 1000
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

    def test_the_wire_would_show_a_gather(self, job, checkpoints, tmp_path):
        job.configure(checkpoints("qwen3", 0), RECIPE, ["actor.strategy=fsdp2"])
        job.on_actors(probes.watch_wire)
        job.on_actors(probes.gather, tmp_path / "whole.pt")
        assert min(job.on_actors(probes.read_wire)) > (tmp_path / "whole.pt").stat().st_size / 2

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

    @pytest.mark.parametrize("offload", ["false", "true"])
    def test_megatron_goes_shard_to_shard(self, job, checkpoints, offload):
        settings = (
            "actor.megatron.tensor_model_parallel_size=2",
            f"actor.megatron.param_offload={offload}",
        )
        job.configure(checkpoints("qwen3", 0), ["model_engine=megatron", *RECIPE], settings)
        for step in range(2):
            job.on_actors(probes.on_megatron, "randomise", step)
            _sync_shard_to_shard(job, step)
            resident = job.on_actors(probes.on_megatron, "resident_bytes")
            assert any(resident) == (offload == "false")
            assert_serves_the_actors(job, probes.on_megatron, "logprobs")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_adapter_goes_alone_and_is_swapped_at_every_step(job, start, strategy):
    start(f"actor.strategy={strategy}", *lora(merge=False))
    whole = sum(tensor.nbytes for tensor in weights("qwen3", 0).values())
    for step in range(3):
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
    def in_fp8(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors |= quantised(name, tensors[name], "block")
        return tensors

    start("actor.strategy=fsdp2", "rollout.quantization=fp8")
    served = _served(job)
    for step in range(2):
        job.on_actors(probes.train)
        assert job.sync(step)["warnings"] == []
        served = _assert_holds_what_verl_gathers(job, tmp_path / "whole.pt", served, in_fp8)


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
    for step in range(2):
        job.on_actors(probes.train)
        assert job.sync(step)["warnings"] == []
        assert job.on_server("last_stop")["staged_bytes"] == [None, None]
        assert assert_serves_the_actors(job)["extra_fields"]["global_steps"] == step
