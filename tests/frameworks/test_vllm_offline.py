"""vLLM's `LLM`, with the whole engine in its caller's process."""

import concurrent.futures
import os

import pytest

import rdmad
from tests.docs.examples import example
from tests.frameworks import vllm_on_cpu
from tests.frameworks.checkpoints import adapter_weights, publish, publish_adapter, weights
from tests.frameworks.reference import PROMPT, Completion
from tests.frameworks.vllm_server import forks
from tests.frameworks.vllm_workers import ENGINE_ARGUMENTS
from tests.system.helpers import eventually

_llm = None  # In the engine's process.


def start(socket, folder, arguments):
    global _llm
    vllm_on_cpu.activate()
    os.environ |= {"RDMAD_SOCKET": str(socket), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM

    _llm = LLM(str(folder), **ENGINE_ARGUMENTS, **arguments)


def complete(adapter=None, number=1):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    greedy = SamplingParams(temperature=0, max_tokens=2, logprobs=0, ignore_eos=True)
    lora = adapter and LoRARequest("tuned", number, adapter)
    (output,) = _llm.generate({"prompt_token_ids": PROMPT}, greedy, lora_request=lora)[0].outputs
    tokens = list(output.token_ids)
    return Completion(tokens, [p[t].logprob for t, p in zip(tokens, output.logprobs, strict=True)])


def update_as_the_manual_does(version):
    def generate():
        assert complete().steps() == [0, 0]

    update = example("docs/vllm.md", "collective_rpc").replacing(": 7", f": {version}")
    update.run(llm=_llm, generate_some_more=generate)


@pytest.fixture
def in_engine():
    others = set(forks().active_children())
    with concurrent.futures.ProcessPoolExecutor(1, forks()) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()
        for child in set(forks().active_children()) - others:
            child.kill()


def test_an_update_between_two_calls(daemon, checkpoints, in_engine):
    extension = {"worker_extension_cls": "rdmad.vllm.WorkerExtension"}
    in_engine(start, daemon.socket, checkpoints("qwen3", 0), extension)
    assert in_engine(complete).steps() == [0, 0]
    in_engine(update_as_the_manual_does, publish(daemon, weights("qwen3", 1)))
    assert in_engine(complete).steps() == [1, 1]


def test_a_request_may_bring_an_adapter_but_not_swap_one(daemon, checkpoints, in_engine):
    in_engine(start, daemon.socket, checkpoints("qwen3", 0), {"enable_lora": True})
    first, second = (publish_adapter(daemon, adapter_weights(step)) for step in (1, 2))
    assert in_engine(complete, first).adapters(0) == [1, 1]
    with pytest.raises(rdmad.FailedPreconditionError, match="add_lora"):  # CURRENT
        in_engine(complete, second, 2)
    assert in_engine(complete, first).adapters(0) == [1, 1]


def test_it_follows_as_it_is_stepped(daemon, checkpoints, in_engine):
    publish(daemon, weights("qwen3", 1))
    following = {"load_format": "rdmad", "model_loader_extra_config": {"follow": True}}
    in_engine(start, daemon.socket, checkpoints("qwen3", 0), following)
    assert in_engine(complete).steps() == [1, 1]
    publish(daemon, weights("qwen3", 2))

    def has_switched():
        steps = in_engine(complete).steps()
        assert steps in ([1, 1], [1, 2], [2, 2])
        return steps == [2, 2]

    eventually(has_switched, 60)
