"""A real vLLM server, built for CPU. RDMAD_TEST_VLLM names the Python that has it."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import rdmad
from tests.python.fp8_reference import quantised
from tests.python.helpers import same
from tests.system.helpers import eventually
from tools.cluster import clean_environment, reserved_port

PYTHON = os.environ.get("RDMAD_TEST_VLLM")
PROMPTS = ["The capital of France is", "def add(a, b):", "Once upon a time"]

pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="set RDMAD_TEST_VLLM; see docs/contributing.md"),
    pytest.mark.timeout(1200),
]


def environment(daemon):
    return clean_environment(
        RDMAD_SOCKET=str(daemon.socket),
        VLLM_SERVER_DEV_MODE="1",
        VLLM_RELOAD_MODE="layerwise",
        VLLM_NO_USAGE_STATS="1",  # Or it would look for its cloud, and call home.
        VLLM_HOST_IP="127.0.0.1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )


class Server:
    def __init__(self, daemon, folder, *flags):
        self._reservation = contextlib.ExitStack()
        self.port = self._reservation.enter_context(reserved_port())
        self.log = daemon.socket.parent / f"vllm-{self.port}.log"
        command = [
            *[PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder],
            *["--host=127.0.0.1", f"--port={self.port}", "--enforce-eager", "--max-model-len=128"],
            *["--kv-cache-memory-bytes=100000000", "--no-enable-prefix-caching", *flags],
        ]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment(daemon), start_new_session=True
            )

    def __enter__(self):
        try:
            eventually(self._is_up, 600)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reservation.close()
        print(self.log.read_text())

    def _is_up(self):
        assert self.process.poll() is None, "vLLM did not start"
        with contextlib.suppress(OSError):
            return self.call("health")[0] == 200
        return False

    def call(self, path, **fields):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
            headers = {"Content-Type": "application/json"}
            server.request("POST" if fields else "GET", f"/{path}", json.dumps(fields), headers)
            response = server.getresponse()
            return response.status, response.read().decode()

    def rpc(self, method, **options):
        status, text = self.call("collective_rpc", method=method, kwargs=options)
        assert status == 200, text
        return json.loads(text)["results"]

    def generate(self):
        """The greedy tokens and their log-probabilities, with no batching."""
        outputs = []
        for prompt in PROMPTS:
            options = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 0}
            status, text = self.call("v1/completions", **options)
            assert status == 200, text
            choice = json.loads(text)["choices"][0]
            outputs.append((choice["text"], choice["logprobs"]["token_logprobs"]))
        return outputs

    def bytes_loaded(self, version):
        """By each rank."""
        pattern = rf"Loaded version {version}, from (\d+) bytes"
        return [int(count) for count in re.findall(pattern, self.log.read_text())]


@contextlib.contextmanager
def staged_by_fsdp(daemon, server, checkpoint, *fp8):
    """Two trainer ranks stage it on entry, and send it on exit."""
    script = Path(__file__).with_name("vllm_trainer.py")
    url = f"http://127.0.0.1:{server.port}" if server else ""
    arguments = [url, checkpoint, daemon.socket.parent / "rendezvous"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [PYTHON, script, *arguments, rank, *fp8]
            ranks.append(
                stack.enter_context(subprocess.Popen(command, env=environment(daemon), **pipes))
            )
            stack.callback(ranks[-1].kill)
        assert all("staged\n" in iter(rank.stdout.readline, "") for rank in ranks)
        yield
        for rank in ranks:
            rank.stdin.close()
        assert [rank.wait() for rank in ranks] == [0, 0]


def test_a_sharded_trainer_can_quantise(pair, checkpoints):
    name = "model.layers.0.mlp.down_proj.weight"
    weight = load_file(checkpoints[1] / "model.safetensors")[name]
    with staged_by_fsdp(pair[1], None, checkpoints[1], "block"), rdmad.connect(pair[0].socket) as c:
        pulled, expected = c.pull("policy"), quantised(name, weight)
    assert same({key: pulled[key] for key in expected}, expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_server_then_says_what_a_fresh_one_does(pair, checkpoints, ranks):
    node, trainer = pair
    parallel = f"--tensor-parallel-size={ranks}"
    with Server(node, checkpoints[1], parallel) as fresh:
        expected = fresh.generate()

    with Server(
        *[node, checkpoints[0], parallel, '--weight-transfer-config={"backend": "rdmad"}'],
        "--worker-extension-cls=rdmad.vllm.WorkerExtension",
    ) as server:
        old = server.generate()
        assert [text for text, _ in old] != [text for text, _ in expected]
        with staged_by_fsdp(trainer, server, checkpoints[1]):
            received = node.ctl("status")["bytes_received"]
            assert server.generate() == old
        assert server.generate() == expected
        assert node.ctl("status")["bytes_received"] == received  # It had all come before.
        model_bytes = node.ctl("ls")["versions"][0]["bytes"]
        print("bytes of each rank:", server.bytes_loaded(1), "of", model_bytes)
        assert server.bytes_loaded(1) == [pytest.approx(model_bytes / ranks, rel=0.01)] * ranks

        trainer.ctl(
            "push",
            "policy",
            checkpoints[2],
        )
        trainer.kill()
        eventually(lambda: not node.ctl("ls")["versions"][0]["nodes"])
        status, text = server.call("init_weight_transfer_engine", init_info={"version": 2})
        assert status != 200  # WHOLE
        assert "node 'trainer'" in text + server.log.read_text()
        assert server.generate() == expected

        node.ctl("push", "policy", checkpoints[0])
        eventually(lambda: server.rpc("rdmad_stage", version=3) == ["True"] * ranks)
        assert server.generate() == expected
        assert [report["version"] for report in server.rpc("rdmad_install", version=3)] == [
            3
        ] * ranks
        assert server.generate() == old

        # vLLM would make the fused layer anew, with zeros for its keys and values.
        part = node.socket.parent / "part.safetensors"
        query = "model.layers.0.self_attn.q_proj.weight"
        save_file({query: load_file(checkpoints[1] / "model.safetensors")[query]}, part)
        node.ctl("push", "policy", part)
        status, text = server.call(
            "init_weight_transfer_engine", init_info={"version": 4, "strict": False}
        )
        assert status != 200
        assert "layers.0.self_attn.qkv_proj" in text
        assert server.generate() == old

    node.ctl("push", "policy", checkpoints[1])
    with Server(node, checkpoints[0], parallel, "--load-format=rdmad") as late:
        assert late.generate() == expected
