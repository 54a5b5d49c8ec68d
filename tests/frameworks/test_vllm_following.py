"""Servers that follow their trainer, whose whole job is to push."""

import contextlib

import pytest

import rdmad
from tests.frameworks.checkpoints import weights
from tests.frameworks.vllm_server import PP2, TP2, from_rdmad
from tests.system.helpers import Tap, eventually


def following(**options):
    return from_rdmad(follow=True, replica="replica", **options)


class Trainer:
    """The number of each version is its step."""

    def __init__(self, daemon):
        self.client = rdmad.connect(daemon.socket)

    def push(self, step, tensors=None, **options):
        tensors = tensors or weights("qwen3", step)
        self.client.push("policy", tensors, version=step, **options).wait_committed()

    def await_served(self, step):
        self.client.wait_installed("policy", step, groups="replica", timeout=30)

    def readers(self):
        return sorted((r.group, r.rank, r.version) for r in self.client.readers("policy"))


@pytest.fixture
def trainer_on():
    with contextlib.ExitStack() as stack:

        def connect(daemon):
            trainer = Trainer(daemon)
            stack.callback(trainer.client.close)
            return trainer

        yield connect


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [([], 1), pytest.param([TP2], 2, marks=pytest.mark.short), ([PP2], 2)],
    ids=["tp1", "tp2", "pp2"],
)
def test_it_starts_on_the_current_version_and_keeps_up(pair, vllm_serve, trainer_on, flags, ranks):
    trainer = trainer_on(pair[1])
    trainer.push(1)
    server = vllm_serve(pair[0], *following(), *flags)
    for step in (1, 2, 3):
        if step > 1:
            trainer.push(step)
        trainer.await_served(step)
        assert server.complete().steps() == [step, step]
        assert trainer.readers() == [("replica", rank, step) for rank in range(ranks)]


def test_it_waits_for_the_first_version(daemon, vllm_serve, trainer_on):
    server = vllm_serve(daemon, *following(), wait=False)
    eventually(lambda: "Loading model from scratch" in server.log(), 120)
    trainer_on(daemon).push(2)
    server.wait_ready()
    assert server.complete().steps() == [2, 2]


def test_a_restarted_server_catches_up(pair, vllm_serve, trainer_on):
    trainer = trainer_on(pair[1])
    trainer.push(1)
    server = vllm_serve(pair[0], *following())
    trainer.await_served(1)
    server.kill()
    eventually(lambda: not trainer.readers())
    trainer.push(2)
    server = vllm_serve(pair[0], *following())
    assert server.complete().steps() == [2, 2]
    trainer.push(3)
    trainer.await_served(3)
    assert server.complete().steps() == [3, 3]


def test_it_outlives_its_daemon(cluster, vllm_serve, trainer_on):
    trainer = trainer_on(cluster.node("trainer", "--transports=tcp"))
    node = cluster.node("reader", "--transports=tcp")
    trainer.push(1)
    server = vllm_serve(node, *following(), TP2)
    node.kill()
    trainer.push(2)
    assert server.complete().steps() == [1, 1]
    node.restart()
    trainer.await_served(2)
    assert server.complete().steps() == [2, 2]


def test_it_follows_a_restarted_trainer_back_to_a_lower_number(daemon, vllm_serve, trainer_on):
    first = trainer_on(daemon)
    first.push(2, run="first")
    server = vllm_serve(daemon, *following())
    first.push(3, run="first")
    first.await_served(3)
    first.client.close()
    second = trainer_on(daemon)
    second.push(1, run="second")
    second.await_served(1)
    assert server.complete().steps() == [1, 1]


@pytest.mark.short
def test_it_serves_through_a_transfer_that_fails(cluster, vllm_serve, trainer_on):  # WHOLE
    node = cluster.node("reader", "--transports=tcp")
    with contextlib.closing(Tap(cluster, "trainer")) as tap:
        trainer = trainer_on(tap.daemon)
        trainer.push(1)
        server = vllm_serve(node, *following(timeout=10), TP2)
        tap.arm(flips=10**9, pause_after=1 << 20)  # It damages what it carries, and stalls.
        trainer.push(2)
        assert tap.paused.wait(30)
        assert server.complete().steps() == [1, 1]
        tap.flow.set()
        eventually(lambda: "cannot switch to version 2" in server.log())
        assert server.complete().steps() == [1, 1]
        assert trainer.readers() == [("replica", 0, 1), ("replica", 1, 1)]
        tap.arm()
        trainer.await_served(2)
        assert server.complete().steps() == [2, 2]


def test_it_passes_over_a_version_that_it_refuses(daemon, vllm_serve, trainer_on):  # WHOLE
    trainer = trainer_on(daemon)
    trainer.push(1)
    server = vllm_serve(daemon, *following())
    trainer.push(2, {n: t for n, t in weights("qwen3", 2).items() if n != "model.norm.weight"})
    eventually(lambda: "cannot switch to version 2" in server.log())
    assert server.complete().steps() == [1, 1]
    assert trainer.readers() == [("replica", 0, 1)]
    trainer.push(3)
    trainer.await_served(3)
    assert server.complete().steps() == [3, 3]


@pytest.mark.parametrize("in_flight", ["continue", "finish", "abort"])
def test_all_ranks_switch_between_two_steps(daemon, vllm_serve, trainer_on, in_flight):
    trainer, length = trainer_on(daemon), 56
    trainer.push(1)
    server = vllm_serve(daemon, *following(in_flight=in_flight), TP2)
    stream = server.stream(length)
    completion = next(stream)
    trainer.push(2)
    list(stream)
    steps = completion.steps()
    old = steps.count(1)
    assert (old == length) == (in_flight == "finish")
    assert steps == [1] * old + ([] if in_flight == "abort" else [2] * (length - old))
    trainer.await_served(2)
    assert server.complete().steps() == [2, 2]


def test_a_pause_of_the_callers_waits_out_requests_and_outlasts_a_switch(
    daemon, vllm_serve, trainer_on
):
    trainer = trainer_on(daemon)
    trainer.push(1)
    server = vllm_serve(daemon, *following(in_flight="finish"))
    stream = server.stream(56)
    completion = next(stream)
    trainer.push(2)
    server.post("pause?mode=wait&clear_cache=false")
    list(stream)
    assert completion.steps() == [1] * 56
    trainer.await_served(2)
    assert server.get("is_paused") == {"is_paused": True}
    server.post("resume")
    assert server.complete().steps() == [2, 2]


@pytest.mark.parametrize("level", [1, 2])
def test_it_wakes_on_the_newest_version(daemon, vllm_serve, trainer_on, level):
    trainer = trainer_on(daemon)
    trainer.push(1)
    server = vllm_serve(daemon, *following(), "--enable-sleep-mode")
    assert server.complete().steps() == [1, 1]
    for newest in (1, 2):  # The first time, nothing is pushed while it sleeps.
        server.post(f"sleep?level={level}")
        if newest > 1:
            trainer.push(newest)
        server.post("wake_up")
        assert server.complete().steps() == [newest, newest]
        trainer.await_served(newest)
