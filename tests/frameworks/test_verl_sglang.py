"""verl's own actors, manager and SGLang servers, under Ray: two ranks to two ranks."""

import pytest

from tests.frameworks.checkpoints import weights
from tests.frameworks.verl_on_cpu import Driver, probes
from tests.frameworks.verl_on_cpu.checks import MARKS, assert_serves_the_actors, lora

pytestmark = MARKS


@pytest.fixture(scope="module")
def job():
    with Driver("sglang") as driver:
        yield driver


@pytest.mark.parametrize("policy", ["whole", "adapter"])
def test_each_step_is_served(job, checkpoints, policy):
    job.remove_replicas()
    settings = ["actor.strategy=fsdp2", *(lora(merge=False) if policy == "adapter" else ())]
    backend = "actor_rollout_ref.rollout.checkpoint_engine.backend=rdmad"
    job.configure(checkpoints("qwen3", 0), [backend], settings)
    job.add_replica()
    whole = sum(tensor.nbytes for tensor in weights("qwen3", 0).values())
    for step in range(3):
        job.on_actors(probes.train)
        before = job.rollout_daemon.ctl("status")["bytes_received"]
        assert job.sync(step)["warnings"] == []
        assert assert_serves_the_actors(job)["extra_fields"]["global_steps"] == step
        received = job.rollout_daemon.ctl("status")["bytes_received"] - before
        if policy == "whole":
            assert whole <= received < 1.02 * whole
            assert job.on_server("received_at_stop") == before + received
        else:
            assert 0 < received < whole / 10
