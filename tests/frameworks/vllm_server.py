"""`vllm serve`, with its own engine and worker processes, and a client of its HTTP API."""

import contextlib
import http.client
import json
import multiprocessing
import os
import re
import signal
import sys

from tests.frameworks import vllm_on_cpu
from tests.frameworks.reference import PROMPT, Completion
from tests.frameworks.vllm_workers import ENGINE_ARGUMENTS
from tests.system.helpers import eventually

EXTENSION = "--worker-extension-cls=rdmad.vllm.WorkerExtension"
TP2 = "--tensor-parallel-size=2"
PP2 = "--pipeline-parallel-size=2"


def from_rdmad(**options):
    return "--load-format=rdmad", f"--model-loader-extra-config={json.dumps(options)}"


def forks():
    """Makes processes that have imported vLLM already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{vllm_on_cpu.__name__}.preload", __name__])
    return context


def _serve(arguments, socket, log):
    os.setsid()
    vllm_on_cpu.activate()  # Again, since multiprocessing has set the path to its parent's.
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ |= {
        "RDMAD_SOCKET": str(socket),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }
    sys.argv = ["vllm", "serve", *arguments]
    from vllm.entrypoints.cli.main import main

    main()


class ServerError(Exception):
    """The server answered with an error. The message is its body."""


class Server:
    def __init__(self, daemon, port, folder, flags):
        self.url = f"http://127.0.0.1:{port}"
        self._port = port
        self._log = daemon.socket.parent / f"vllm-{port}.log"
        self._log.touch()
        arguments = [
            str(folder),
            "--served-model-name=policy",
            "--host=127.0.0.1",
            f"--port={port}",
        ]
        for key, value in ENGINE_ARGUMENTS.items():
            arguments.append(f"--{key}" if value is True else f"--{key}={value}")
        self._process = forks().Process(
            target=_serve, args=([*arguments, *flags], daemon.socket, self._log)
        )
        self._process.start()

    def wait_ready(self):
        def is_ready():
            assert self._process.is_alive(), "vLLM did not start"
            with contextlib.suppress(OSError), self._open("GET", "health") as response:
                return response.status == 200
            return False

        eventually(is_ready, 120)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def log(self):
        return self._log.read_text()

    def get(self, path):
        with self._open("GET", path) as response:
            return json.load(response)

    def post(self, path, **fields):
        with self._open("POST", path, json.dumps(fields)) as response:
            text = response.read().decode()
        if response.status != 200:
            raise ServerError(text)
        return json.loads(text) if text.startswith("{") else text

    def prefix_hits(self):
        """How many tokens have come from the prefix cache."""
        with self._open("GET", "metrics") as response:
            text = response.read().decode()
        return float(re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)$", text, re.MULTILINE)[1])

    def rpc(self, method, **options):
        return self.post("collective_rpc", method=method, kwargs=options)["results"]

    def install(self, version, **options):
        return self.rpc("rdmad_install", version=version, **options)

    def complete(self, tokens=2, model="policy"):
        (choice,) = self.post("v1/completions", **_request(tokens, model))["choices"]
        return _extend(Completion(), choice)

    def stream(self, tokens):
        """Yields the completion so far, each time that it grows."""
        completion = Completion()
        body = json.dumps(_request(tokens, "policy") | {"stream": True})
        with self._open("POST", "v1/completions", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield _extend(completion, json.loads(line[len("data: ") :])["choices"][0])

    @contextlib.contextmanager
    def _open(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, f"/{path}", body, {"Content-Type": "application/json"})
            yield connection.getresponse()


def _request(tokens, model):
    greedy = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    return greedy | {"model": model, "prompt": PROMPT, "max_tokens": tokens}


def _extend(completion, choice):
    completion.tokens += choice["token_ids"] or []
    completion.logprobs += (choice["logprobs"] or {}).get("token_logprobs", [])
    completion.finish_reason = choice["finish_reason"]
    return completion
