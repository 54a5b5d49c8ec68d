"""A trainer and SGLang servers, on two nodes."""

import concurrent.futures
import contextlib
import functools
import json
import shutil

import rdmad
from tests.frameworks.checkpoints import weights
from tests.frameworks.sglang_on_cpu import probes
from tests.frameworks.sglang_on_cpu.server import IS_OLD, Launcher, Server

# What some of the table's models need. On a CPU, Triton's attention stands for plain torch's.
FLAGS = {
    "deepseek-v3-mtp": ["--speculative-algorithm=EAGLE"],
    "gpt-oss": ["--attention-backend=triton"],
    "gemma4": ["--attention-backend=triton"],
    "qwen3-next": [
        '--json-model-override-args={"full_attention_interval": 2}',
        "--disable-radix-cache",
    ],
}
if IS_OLD:  # It has no default for the first, and has the others only if Gemma 4 has vision.
    FLAGS["gpt-oss"].append('--json-model-override-args={"swiglu_limit": 7.0}')
    _HEADS = {"head_dim": 128, "v_head_dim": 128, "swa_head_dim": 64, "swa_v_head_dim": 64}
    _HEADS["swa_num_key_value_heads"] = 2
    FLAGS["gemma4"].append(f"--json-model-override-args={json.dumps(_HEADS)}")

_launcher = functools.cache(Launcher)
_cold_weights = {}


class Lab:
    def __init__(self, stack, pair, checkpoints, scratch):
        self.node = pair[0]
        self.trainer = stack.enter_context(rdmad.connect(pair[1].socket))
        self.threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        self._stack, self._checkpoints, self._scratch = stack, checkpoints, scratch

    def push(self, model, step, name="policy", **options):
        """`model` is one of the table's, or tensors. The version has the step's number."""
        tensors = weights(model, step) if isinstance(model, str) else model
        self.trainer.push(name, tensors, **{"version": step} | options).wait_committed()

    def launch(self, folder, *flags, **options):
        server = Server(_launcher(), self._scratch, self.node, folder, flags, **options)
        self._stack.callback(lambda: print(f"---- {server.url}\n{server.log}"))
        self._stack.callback(server.kill)
        return server

    def from_files(self, model, *flags, **options):
        """Started on step 0, and open to updates."""
        loader = "--custom-weight-loader=rdmad.sglang.load_weights"
        return self.launch(self._checkpoints(model, 0), loader, *flags, **options).started()

    def from_rdmad(self, model, settings, *flags, **options):
        """Its folder has no weights. It may still be starting."""
        folder = self._scratch / model
        ignore = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(self._checkpoints(model, 0), folder, ignore=ignore, dirs_exist_ok=True)
        own = "--load-format=rdmad", f"--model-loader-extra-config={json.dumps(settings)}"
        return self.launch(folder, *own, *flags, **options)

    @contextlib.contextmanager
    def cold(self, model, step, *flags, **options):
        """A server that knows nothing of rdmad, and has read that checkpoint's files."""
        server = self.launch(self._checkpoints(model, step), *flags, **options).started()
        yield server
        server.kill()

    def cold_weights(self, *args, **options):
        key = repr((args, sorted(options.items())))
        if key not in _cold_weights:
            with self.cold(*args, **options) as server:
                _cold_weights[key] = server.weights()
        return _cold_weights[key]

    def start_generating(self, server, tokens, **options):
        """Returns a future. The request runs slowly until `server.hurry()`."""
        server.call(probes.pace_steps, 0.3)
        reply = self.threads.submit(server.generate, tokens, **options)
        server.wait(lambda: any(server.call(probes.count_running)))
        return reply
