"""Updates that a caller asks of a generating server, whose prefix cache is on."""

import base64
import concurrent.futures
import io

import PIL.Image
import pytest

from tests.frameworks.checkpoints import publish, weights
from tests.frameworks.skips import Gap
from tests.frameworks.vllm_on_cpu import IS_OLD
from tests.frameworks.vllm_server import EXTENSION, PP2, TP2, ServerError, from_rdmad
from tests.system.helpers import eventually

SLEEPS = "--enable-sleep-mode"


def push(daemon, step):
    return publish(daemon, weights("qwen3", step))


@pytest.mark.parametrize("flags", [[], [TP2], [PP2]], ids=["tp1", "tp2", "pp2"])
def test_nothing_cached_outlives_an_update(pair, vllm_serve, flags):  # CURRENT
    node, trainer = pair
    server = vllm_serve(node, EXTENSION, *flags)
    assert server.complete().steps() == [0, 0]
    version = push(trainer, 1)
    eventually(lambda: set(server.rpc("rdmad_stage", version=version)) == {"True"})
    assert server.complete().steps() == [0, 0]
    assert eventually(server.prefix_hits) == 64

    received = node.ctl("status")["bytes_received"]
    server.install(version)
    assert server.complete().steps() == [1, 1]
    assert node.ctl("status")["bytes_received"] == received  # It had all come before.
    assert "Verified " in server.log()


def test_keeping_the_cache_is_a_choice(daemon, vllm_serve):
    server = vllm_serve(daemon, EXTENSION)
    server.complete()
    server.install(push(daemon, 1), keep_caches=True)
    assert server.complete().steps() == [None, None]  # New weights, on old keys and values.
    assert eventually(server.prefix_hits) == 64


def describe_image(server):
    picture = io.BytesIO()
    PIL.Image.radial_gradient("L").resize((32, 32)).convert("RGB").save(picture, "PNG")
    url = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    options = {"max_tokens": 2, "temperature": 0, "logprobs": True, "ignore_eos": True}
    (choice,) = server.post("v1/chat/completions", messages=messages, **options)["choices"]
    return [(token["token"], token["logprob"]) for token in choice["logprobs"]["content"]]


def test_no_encoded_image_outlives_an_update(daemon, vllm_serve):  # CURRENT
    template = "--chat-template={{ '<|vision_start|><|image_pad|><|vision_end|>' }}"
    flags = template, "--chat-template-content-format=openai", "--no-enable-prefix-caching"
    expected = describe_image(vllm_serve(daemon, *flags, model="qwen3-vl", step=1))
    server = vllm_serve(daemon, EXTENSION, *flags, model="qwen3-vl")
    first = describe_image(server)
    server.install(publish(daemon, weights("qwen3-vl", 1)))
    assert describe_image(server) == expected
    server.install(publish(daemon, weights("qwen3-vl", 0)), keep_caches=True)
    assert describe_image(server) != first  # So there is such a cache.


@pytest.mark.parametrize("in_flight", ["continue", "finish", "abort"])
def test_a_request_in_flight(daemon, vllm_serve, in_flight):
    server, version, length = vllm_serve(daemon, EXTENSION), push(daemon, 1), 56
    eventually(lambda: server.rpc("rdmad_stage", version=version) == ["True"])
    stream = server.stream(length)
    completion = next(stream)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        installing = threads.submit(server.install, version, in_flight=in_flight)
        list(stream)
        installing.result()
    steps = completion.steps()
    old = steps.count(0)
    assert (old == length) == (in_flight == "finish")
    assert steps == [0] * old + ([] if in_flight == "abort" else [1] * (length - old))
    assert completion.finish_reason == ("abort" if in_flight == "abort" else "length")
    assert server.complete().steps() == [1, 1]


def test_it_goes_on_serving_after_updates_that_fail(pair, vllm_serve):  # WHOLE
    node, trainer = pair
    server = vllm_serve(node, EXTENSION, TP2)
    server.install(push(trainer, 1))
    partial = weights("qwen3", 2)
    del partial["model.norm.weight"]
    with pytest.raises(ServerError):
        server.install(publish(trainer, partial))
    assert "would leave ['model.norm.weight'] unfilled" in server.log()
    assert server.complete().steps() == [1, 1]

    version = push(trainer, 2)
    trainer.kill()
    with pytest.raises(ServerError):
        server.install(version, timeout=3)
    assert server.complete().steps() == [1, 1]
    server.install(push(node, 3))
    assert server.complete().steps() == [3, 3]


def test_it_warns_of_a_version_that_changes_nothing(daemon, vllm_serve):
    server = vllm_serve(daemon, EXTENSION)
    for step in (1, 2):
        server.install(push(daemon, step))
    assert "has the same bytes" not in server.log()
    server.install(push(daemon, 2))
    assert "has the same bytes as version 2" in server.log()


@pytest.mark.parametrize("level", [1, 2])
def test_sleeping_weights_are_not_written(daemon, vllm_serve, level):
    server, version = vllm_serve(daemon, EXTENSION, SLEEPS), push(daemon, 1)
    server.post(f"sleep?level={level}")
    with pytest.raises(ServerError):
        server.install(version)
    assert "the engine is asleep" in server.log()
    server.post("wake_up?tags=weights")
    server.install(version)
    server.post("wake_up")
    assert server.complete().steps() == [1, 1]


@Gap.NO_LOADER_RELOAD.mark(IS_OLD)
def test_reload_weights_after_a_deep_sleep(daemon, vllm_serve):
    push(daemon, 1)
    server = vllm_serve(daemon, *from_rdmad(), SLEEPS)
    assert server.complete().steps() == [1, 1]
    server.post("sleep?level=2")
    push(daemon, 2)
    server.post("wake_up?tags=weights")
    server.rpc("reload_weights")
    server.post("wake_up")
    assert server.complete().steps() == [2, 2]


def test_a_pause_of_the_callers_outlasts_an_update(daemon, vllm_serve):
    server = vllm_serve(daemon, EXTENSION)
    server.complete()
    server.post("pause?mode=keep&clear_cache=false")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.complete)
        server.install(push(daemon, 1))
        server.install(push(daemon, 2))
        server.post("resume")
        assert waiting.result().steps() == [2, 2]
