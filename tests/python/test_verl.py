"""Our side of verl, among doubles. tests/frameworks has verl itself."""

import asyncio
import types
from unittest import mock

import pytest
import safetensors.torch
import torch

import rdmad
from rdmad._verl import sync as driver
from rdmad._verl.actors import Actor, Form, _published_in_fp32
from rdmad._verl.transfers import Transfers
from tests.python.helpers import raises, same


def sync(actors, rollouts, state, step):
    metadata = [engine.prepare() for engine in actors + rollouts]
    topology = Transfers.build_topology(len(actors), len(rollouts), metadata)
    for engines, options in zip((actors, rollouts), topology, strict=True):
        for rank, engine in enumerate(engines):
            engine.init_process_group(**{name: values[rank] for name, values in options.items()})
    streams = [iter(state.items()) for _ in actors]

    async def receive(engine):
        return {name: tensor.cpu().clone() async for name, tensor in engine.receive_weights(step)}

    async def run():
        sends = [actor.send_weights(s, step) for actor, s in zip(actors, streams, strict=True)]
        return await asyncio.gather(*map(receive, rollouts), *sends)

    received = asyncio.run(run())[: len(rollouts)]
    assert not any(list(stream) for stream in streams)
    for engine in actors + rollouts:
        engine.finalize()
    return received


def test_steps_may_repeat_or_be_absent_and_either_side_may_be_new(daemon, monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", str(daemon.socket))
    actors, rollouts = [Transfers(1), Transfers(1)], [Transfers(1)]
    for round_, step in enumerate([0, 0, None, 7, 3]):
        if round_ == 3:
            rollouts.append(Transfers(1))
        if round_ == 4:
            actors = [Transfers(1)]
        embedding = torch.randn(64, 8)
        state = {"embed": embedding, "w": torch.randn(8).bfloat16(), "head": embedding}
        assert all(same(got, state) for got in sync(actors, rollouts, state, step))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"modle": "a"}, "engine_kwargs.rdmad has no option ['modle']"),
        ({"gather": "false"}, "with no quotes"),
        ({"timeout": "long"}, "number of seconds"),
    ],
)
def test_a_bad_option_is_named(options, phrase):
    with raises(rdmad.InvalidArgumentError, phrase):
        Transfers(1, **options)


class Job:
    """A manager with two replicas. `calls` has what is asked of them and of the actors."""

    def __init__(self, *, name="vllm", mode="standalone", obstacle=None, model=None, options=None):
        self.calls = mock.AsyncMock()
        self.calls.prepare.return_value = {"run": "r", "version": 1}
        self.calls.server.rdmad_obstacle.remote.return_value = obstacle
        self.config = types.SimpleNamespace(engine_kwargs={"rdmad": options or {}})
        self.actor_wg = types.SimpleNamespace(
            world_size=1,
            execute_checkpoint_engine=lambda method, **_: [getattr(self.calls, method[0])()],
            update_weights=lambda **_: [self.calls.push()],
        )
        replica = types.SimpleNamespace(
            config=types.SimpleNamespace(name=name, dtype="bfloat16", quantization=None),
            model_config=model or {},
            rollout_mode=types.SimpleNamespace(value=mode),
            servers=[self.calls.server],
            abort_all_requests=self.calls.stop,
            resume_generation=self.calls.resume,
        )
        self.replicas = [replica, replica]

    def sync(self):
        asyncio.run(driver.sync(self, 7, self.calls.gather))

    def steps(self):
        names = [
            name.removeprefix("server.rdmad_").removesuffix(".remote")
            for name, *_ in self.calls.mock_calls
        ]
        return [name for name in names if name not in ("obstacle", "prepare", "init_process_group")]


@pytest.mark.parametrize(
    ("failure", "last"), [(None, "resume"), ("rdmad_stage", "stage"), ("rdmad_install", "install")]
)
def test_generation_stops_only_when_all_have_staged_and_resumes_only_when_all_have_installed(
    failure, last
):
    job = Job()
    if failure:
        getattr(job.calls.server, failure).remote.side_effect = [None, MemoryError]
        with pytest.raises(MemoryError):
            job.sync()
    else:
        job.sync()
    order = ["stage", "stop", "install", "resume"]
    assert job.steps() == ["push", *(s for s in order[: order.index(last) + 1] for _ in range(2))]


def _without_the_plugin():
    job = Job()
    del job.calls.server.rdmad_obstacle
    return job


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Job(name="trtllm"), "no adapter for trtllm"),
        (lambda: Job(obstacle="a server says so"), "a server says so"),
        (_without_the_plugin, "VERL_USE_EXTERNAL_PLUGINS"),
    ],
)
def test_rollouts_that_cannot_load_slices_are_left_to_verl_with_a_warning(make, cause):
    job = make()
    with pytest.warns(rdmad.FallbackWarning, match=cause):
        job.sync()
    assert job.steps() == ["gather"]


@pytest.mark.parametrize("model", [{"lora_rank": 8}, {"lora": {"rank": 8, "merge": False}}])
def test_the_gathering_path_refuses_an_adapter_that_verl_would_leave_out(model):  # CURRENT
    job = Job(obstacle="it is asked for", model=model, options={"gather": True})
    with raises(rdmad.FailedPreconditionError, "it is asked for", "lora.merge=true"):
        job.sync()
    assert job.steps() == []


def test_only_fsdp_pushes_an_adapter_alone():
    engine = types.SimpleNamespace(engine_config=types.SimpleNamespace(strategy="megatron"))
    with raises(rdmad.FailedPreconditionError, "megatron", "lora.merge=true"):
        Actor(engine, Form("bfloat16", is_fp8=False, is_adapter=True))


def test_colocated_rollouts_are_refused():
    with raises(rdmad.FailedPreconditionError, "backend=naive"):
        Job(mode="hybrid").sync()


def test_what_a_narrow_checkpoint_has_in_fp32_is_not_cast(tmp_path):
    tensors = {f"layers.{i}.{key}": torch.ones(2) for i in range(2) for key in ("A_log", "u", "v")}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert _published_in_fp32(tmp_path) == []
    narrow = {name: t if "A_log" in name else t.bfloat16() for name, t in tensors.items()}
    safetensors.torch.save_file(narrow, tmp_path / "model.safetensors")
    assert _published_in_fp32(tmp_path) == ["layers.*.A_log"]
