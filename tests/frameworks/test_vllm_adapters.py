"""LoRA adapters, from rdmad's memory into a generating server."""

import pytest

import rdmad
from tests.frameworks.checkpoints import adapter_weights, publish, publish_adapter, weights
from tests.frameworks.skips import Gap
from tests.frameworks.vllm_on_cpu import IS_OLD
from tests.frameworks.vllm_server import EXTENSION, TP2, ServerError

# The old release gathers an adapter's products among the ranks even where they are not sharded.
TWO_RANKS = [TP2, "--fully-sharded-loras"] if IS_OLD else [TP2]


def load(server, name, path):
    server.post("v1/load_lora_adapter", lora_name=name, lora_path=path, load_inplace=True)


@pytest.mark.parametrize(
    "flags", [[], pytest.param(TWO_RANKS, marks=pytest.mark.short)], ids=["tp1", "tp2"]
)
def test_an_adapter_is_swapped_under_its_name(daemon, vllm_serve, flags):  # CURRENT
    server = vllm_serve(daemon, "--enable-lora", *flags)
    for step in (1, 2):
        load(server, "tuned", publish_adapter(daemon, adapter_weights(step)))
        assert server.complete(model="tuned").adapters(0) == [step, step]
    assert server.complete().steps() == [0, 0]


def test_more_adapters_than_the_workers_hold(daemon, vllm_serve):
    server = vllm_serve(daemon, "--enable-lora", "--max-loras=1")
    for step in (1, 2):
        load(server, f"step-{step}", publish_adapter(daemon, adapter_weights(step)))
    for step in (1, 2):
        assert server.complete(model=f"step-{step}").adapters(0) == [step, step]


def test_an_adapter_that_is_gone_fails_only_its_request(daemon, vllm_serve):
    server = vllm_serve(daemon, "--enable-lora", "--max-loras=1")
    for name, step in (("gone", 1), ("kept", 2), ("third", 1), ("fourth", 1)):
        path = publish_adapter(daemon, adapter_weights(step), model=name)
        load(server, name, f"{path}?timeout=2")
    with rdmad.connect(daemon.socket) as client:
        client.remove("gone")
    with pytest.raises(ServerError):
        server.complete(model="gone")
    assert server.complete(model="kept").adapters(0) == [2, 2]  # It is fetched again.


def test_a_bad_adapter_leaves_the_last(daemon, vllm_serve):  # WHOLE
    server = vllm_serve(daemon, "--enable-lora", *TWO_RANKS)
    load(server, "tuned", publish_adapter(daemon, adapter_weights(1)))
    with pytest.raises(ServerError, match="no LoRA configuration"):
        load(server, "tuned", f"rdmad://adapter/{publish(daemon, adapter_weights(2), 'adapter')}")
    assert server.complete(model="tuned").adapters(0) == [1, 1]
    with pytest.raises(ServerError, match="DoRA"):  # By vLLM itself.
        load(server, "tuned", publish_adapter(daemon, adapter_weights(2), use_dora=True))
    assert server.complete(model="tuned").adapters(0) == [1, 1]


def test_an_adapter_stays_through_an_update_of_its_base(daemon, vllm_serve):
    server = vllm_serve(daemon, "--enable-lora", EXTENSION)
    load(server, "tuned", publish_adapter(daemon, adapter_weights(2)))
    assert server.complete(model="tuned").adapters(0) == [2, 2]
    server.install(publish(daemon, weights("qwen3", 1)))
    assert server.complete(model="tuned").adapters(1) == [2, 2]
    assert server.complete().steps() == [1, 1]


@Gap.NO_RELOAD_WITH_LORA.mark(IS_OLD)
def test_a_swap_after_a_deep_sleep_and_a_reload_from_the_folder(daemon, vllm_serve):
    server = vllm_serve(daemon, "--enable-lora", "--enable-sleep-mode", EXTENSION)
    load(server, "tuned", publish_adapter(daemon, adapter_weights(1)))
    server.post("sleep?level=2")
    server.post("wake_up?tags=weights")
    server.rpc("reload_weights")
    server.post("wake_up")
    load(server, "tuned", publish_adapter(daemon, adapter_weights(2)))
    assert server.complete(model="tuned").adapters(0) == [2, 2]
