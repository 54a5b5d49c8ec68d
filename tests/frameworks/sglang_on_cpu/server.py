"""Real SGLang servers on the CPU, as a test sees them."""

import base64
import contextlib
import importlib.metadata
import io
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import PIL.Image
import psutil
import requests
import torch

import rdmad.sglang
from tests.frameworks.sglang_on_cpu import probes

CALL = "call:"
IS_OLD = importlib.metadata.version("sglang").startswith("0.")
PROMPT = list(range(20, 52))
LONG = 64  # Tokens of a request that stays in flight.

_ADMIN = {"Authorization": "Bearer test"}
# The network namespace is the tests' own. Its ephemeral ports, which the ranks take, lie higher.
_ports = itertools.cycle(range(10_000, 30_000, 300))
_ON_A_CPU = [
    *("--device=cpu", "--attention-backend=torch_native"),
    *("--max-total-tokens=2048", "--context-length=512", "--max-running-requests=8"),
    *("--skip-server-warmup", "--random-seed=0", "--host=127.0.0.1", "--admin-api-key=test"),
    *(["--disable-cuda-graph", "--disable-piecewise-cuda-graph"] if IS_OLD else []),
    *(["--disable-fast-image-processor"] if IS_OLD else []),
]
# The flags of each, and its number of ranks.
LAYOUTS = {
    "tp1": ([], 1),
    "tp2": (["--tp-size=2"], 2),
    "ep2": (["--tp-size=2", "--ep-size=2"], 2),
    "pp2": (["--pp-size=2"], 2),
    "dp2": (["--dp-size=2"], 2),
    "dp-attention": (
        [
            "--tp-size=2",
            *(["--dp-size=2", "--enable-dp-attention"] if IS_OLD else ["--attn-dp-size=2"]),
        ],
        2,
    ),
}


class ExitedError(Exception):
    """Its text is the server's log."""


class Launcher:
    """Its process, and any server that is left, end with this one."""

    def __init__(self):
        ours, theirs = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.frameworks.sglang_on_cpu.launcher", str(theirs)],
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
            text=True,
        )
        os.close(theirs)
        self._answers = os.fdopen(ours)

    def start(self, **server):
        print(json.dumps(server), file=self._process.stdin, flush=True)
        return int(self._answers.readline())


class Server:
    def __init__(
        self,
        launcher,
        scratch,
        daemon,
        folder,
        flags,
        layout="tp1",
        forks=True,
        mocks=(),
        module="sglang.launch_server",
    ):
        layout_flags, self.ranks = LAYOUTS[layout]
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._log = self._scratch / "log"
        self._log.touch()
        port = next(_ports)
        self.url = f"http://127.0.0.1:{port}"
        bound = 1 if IS_OLD and layout in ("pp2", "dp2") else self.ranks
        self._group = launcher.start(
            module=module,
            arguments=[
                f"--model-path={folder}",
                f"--port={port}",
                *_ON_A_CPU,
                *layout_flags,
                *flags,
            ],
            variables={
                "RDMAD_SOCKET": str(daemon.socket),
                "SGLANG_OPT_SCHEDULER_SHM_SYNC": "0",  # Its ranks would spin as they wait.
                "SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "120",  # Imports can be slow.
                "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * bound),
            },
            log=str(self._log),
            forks=forks,
            mocks=[mock.__name__ for mock in mocks],
        )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait(self, condition, seconds=120):
        """Returns the condition's first true value."""
        deadline = time.monotonic() + seconds
        while True:
            if not psutil.pid_exists(self._group) or "Scheduler hit an exception" in self.log:
                raise ExitedError(self.log)
            with contextlib.suppress(requests.ConnectionError):
                if value := condition():
                    return value
            assert time.monotonic() < deadline, "the server took too long"
            time.sleep(0.05)

    def started(self):
        self.wait(lambda: self.version)
        return self

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._group, signal.SIGKILL)

    @property
    def version(self):
        return requests.get(f"{self.url}/model_info", timeout=60).json()["weight_version"]

    def send(self, route, **body):
        return requests.post(f"{self.url}/{route}", json=body, headers=_ADMIN, timeout=120)

    def post(self, route, **body):
        reply = self.send(route, **body)
        assert reply.ok, reply.text
        return reply.json() if reply.content else None

    def update(self, **payload):
        """Returns the reply's message."""
        return self.post("plugin_weight_update", handler="rdmad", payload=payload)["message"]

    def refusal(self, **payload):
        reply = self.send("plugin_weight_update", handler="rdmad", payload=payload)
        assert (reply.status_code, reply.json()["success"]) == (400, False), reply.text
        return reply.json()["message"]

    def send_tensors(self, named_tensors, **fields):
        """In a session, where SGLang has them. Returns the reply."""
        torch.multiprocessing.set_sharing_strategy("file_system")  # The server is not our child.
        pickles = (ForkingPickler.dumps(named_tensors) for _ in range(self.ranks))
        copies = [base64.b64encode(copy).decode() for copy in pickles]
        if not IS_OLD:
            self.post("begin_weight_update")
        reply = self.send("update_weights_from_tensor", serialized_named_tensors=copies, **fields)
        if not IS_OLD:
            assert self.send("end_weight_update").ok or not reply.ok
        return reply.json()

    def update_from_tensor(self, version, *, flush_cache=True, **options):
        """By the custom loader's route."""
        request = rdmad.sglang.request("policy", version, **options)
        load_format = rdmad.sglang.LOAD_FORMAT
        return self.send_tensors(request, load_format=load_format, flush_cache=flush_cache)

    def describe_image(self):
        """Returns tokens, with their log-probabilities."""
        file = io.BytesIO()
        PIL.Image.radial_gradient("L").convert("RGB").resize((32, 32)).save(file, "PNG")
        reply = self.post(
            "generate",
            text="<|vision_start|><|image_pad|><|vision_end|>What is this?",
            image_data=f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
            sampling_params={"temperature": 0, "max_new_tokens": 2},
            return_logprob=True,
        )
        return reply["meta_info"]["output_token_logprobs"]

    def generate(self, tokens=4, prompt=PROMPT, **options):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return self.post("generate", input_ids=prompt, sampling_params=sampling, **options)

    def call(self, function, *arguments):
        """Runs `function(scheduler, *arguments)` between two steps. Returns each rank's result."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self.post(
            "close_session",
            session_id=CALL + json.dumps([function.__name__, arguments, str(folder)]),
        )
        self.wait(lambda: len(list(folder.glob("*.pt"))) == self.ranks)
        results = [torch.load(path, weights_only=False) for path in folder.iterdir()]
        for path in folder.iterdir():
            path.unlink()
        return [result for _, result in sorted(results, key=lambda pair: pair[0])]

    def weights(self):
        """Of each rank: a digest of every parameter, buffer and tensor derived from them."""
        return self.call(probes.digests)

    def hurry(self):
        self.call(probes.pace_steps, 0)
