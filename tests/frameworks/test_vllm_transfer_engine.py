"""vLLM's weight-transfer API, from a trainer of two FSDP ranks to a generating server."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import rdmad
from tests.docs.examples import example
from tests.frameworks import vllm_on_cpu
from tests.frameworks.checkpoints import publish, weights
from tests.frameworks.skips import Gap
from tests.frameworks.vllm_server import TP2, ServerError, forks
from tests.python.fp8_reference import quantised
from tests.python.helpers import raises, same
from tools.cluster import clean_environment

needs_sessions = Gap.NO_TRANSFER_SESSION.mark(vllm_on_cpu.IS_OLD)
BACKEND = '--weight-transfer-config={"backend": "rdmad"}'


@contextlib.contextmanager
def staged_by_fsdp(daemon, url, checkpoint, *fp8):
    """Two trainer ranks stage it on entry, and send it on exit."""
    script = Path(__file__).with_name("vllm_trainer.py")
    arguments = [url, checkpoint, daemon.socket.parent / "rendezvous"]
    environment = clean_environment(RDMAD_SOCKET=str(daemon.socket), **vllm_on_cpu.variables())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, script, *arguments, rank, *fp8]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            stack.callback(ranks[-1].kill)
        assert all("staged\n" in iter(rank.stdout.readline, "") for rank in ranks)
        yield
        for rank in ranks:
            rank.stdin.close()
        assert [rank.wait() for rank in ranks] == [0, 0]


@needs_sessions
def test_a_sharded_trainer_stages_and_then_sends(pair, vllm_serve, checkpoints):
    node, trainer = pair
    server = vllm_serve(node, BACKEND, TP2)
    with staged_by_fsdp(trainer, server.url, checkpoints("qwen3", 1)):
        received = node.ctl("status")["bytes_received"]
        assert server.complete().steps() == [0, 0]
    assert server.complete().steps() == [1, 1]
    assert node.ctl("status")["bytes_received"] == received  # It had all come before.


@needs_sessions
def test_a_sharded_trainer_can_quantise(daemon, checkpoints):
    name = "model.layers.0.mlp.down_proj.weight"
    with staged_by_fsdp(daemon, "", checkpoints("qwen3", 1), "block"):
        expected = quantised(name, weights("qwen3", 1)[name])
        with rdmad.connect(daemon.socket) as client:
            pulled = client.pull("policy")
    assert same({key: pulled[key] for key in expected}, expected)
    assert pulled["model.tokens_seen"].tolist() == [0]


def send_as_the_manual_does(socket, url, checkpoint):
    vllm_on_cpu.activate()
    os.environ["RDMAD_SOCKET"] = str(socket)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    sync = example("docs/vllm.md", "trainer_init").replacing("http://server:8000", url)
    sync.run(torch=torch, model=model, rank=0, world_size=1, step=7)["engine"].shutdown()


@needs_sessions
def test_the_manuals_trainer(daemon, vllm_serve, checkpoints):
    server = vllm_serve(daemon, BACKEND)
    arguments = daemon.socket, server.url, checkpoints("qwen3", 1)
    with concurrent.futures.ProcessPoolExecutor(1, forks()) as trainer:
        trainer.submit(send_as_the_manual_does, *arguments).result()
    assert server.complete().steps() == [1, 1]


def send(server, version):
    server.post("start_weight_update")
    server.post("update_weights", update_info={"version": version})
    server.post("finish_weight_update")


@needs_sessions
def test_a_refused_session_leaves_the_server_serving(daemon, vllm_serve):  # WHOLE
    server = vllm_serve(daemon, BACKEND)
    with pytest.raises(ServerError):
        send(server, publish(daemon, weights("gemma4", 1)))
    server.wait_ready()
    assert server.complete().steps() == [0, 0]
    send(server, publish(daemon, weights("qwen3", 1)))
    assert server.complete().steps() == [1, 1]


@needs_sessions
def test_a_refused_session_after_a_deep_sleep(daemon, vllm_serve):
    server = vllm_serve(daemon, BACKEND, "--enable-sleep-mode")
    server.post("sleep?level=2")
    server.post("wake_up?tags=weights")
    with pytest.raises(ServerError):
        send(server, publish(daemon, weights("gemma4", 1)))
    send(server, publish(daemon, weights("qwen3", 1)))
    server.post("wake_up")
    assert server.complete().steps() == [1, 1]


def test_a_release_whose_api_is_unsafe_is_told_what_to_use(vllm):
    refusal = raises(rdmad.FailedPreconditionError, "--worker-extension-cls")
    with refusal if vllm_on_cpu.IS_OLD else contextlib.nullcontext():
        vllm.start("qwen3", weight_transfer_config={"backend": "rdmad"})
