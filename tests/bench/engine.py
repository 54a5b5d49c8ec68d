"""How long vLLM's workers stand still for an update, beside one copy of their weights."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy
import torch
import torch.distributed as dist

import rdmad
from tests.bench.peers.isolation import has_only_loopback
from tests.bench.targets import WARM_UPS, Targets, median_of
from tests.bench.torch_routes import MODEL_BYTES, QWEN3
from tests.frameworks.vllm_ranks import LAYOUTS, Workers
from tools.cluster import Cluster

STEPS = WARM_UPS + 9
QWEN3_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
SETTINGS = LAYOUTS["tp2"] | {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "worker_extension_cls": "rdmad.vllm.WorkerExtension",
}


def _timed(action):
    dist.barrier()
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _time_step(worker, version, value):
    """On each rank. The copy is between two warm, flat buffers as large as its parameters."""
    parameters = list(worker.model_runner.get_model().parameters())
    if not hasattr(worker, "ceiling_buffers"):
        size = sum(parameter.nbytes for parameter in parameters)
        worker.ceiling_buffers = numpy.ones((2, size), numpy.uint8)
    ask = _timed(lambda: worker.rdmad_stage(version=version))
    while not worker.rdmad_stage(version=version):
        time.sleep(0.01)
    time.sleep(0.5)  # The daemon prepares the next version's memory.
    pause = _timed(lambda: worker.rdmad_install(version=version))
    copy = _timed(lambda: numpy.copyto(*worker.ceiling_buffers))
    assert all(bool((parameter == value).all()) for parameter in parameters)
    return {"ask": ask, "pause": pause, "copy": copy}


def measure(folder, socket):
    """Returns the slower rank's seconds, for each step."""
    (folder / "config.json").write_text(json.dumps(QWEN3_CONFIG))
    tensors = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in QWEN3.items()}
    workers, steps = Workers(2, folder / "store"), []
    try:
        workers.start(folder, socket, SETTINGS)
        with rdmad.connect(socket) as trainer:
            for step in range(1, STEPS + 1):
                value = (1 + step / 128) * 4.0**step  # Both of its bytes change in every step.
                for tensor in tensors.values():
                    tensor.fill_(value)
                trainer.push("policy", tensors, version=step, keep=1).wait_committed()
                ranks = workers.run(_time_step, step, value)
                steps.append({key: max(rank[key] for rank in ranks) for key in ranks[0]})
    finally:
        workers.close()
    return steps


def main():
    if not has_only_loopback():
        raise SystemExit("vLLM runs only where there is just loopback. Use ./dev bench engine.")
    print(f"Inside vLLM's Qwen3, on the CPU: {MODEL_BYTES / 1e9:.2f} GB in two ranks", flush=True)
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        steps = measure(Path(folder), cluster.alone("both").socket)
    pause, copy = median_of(steps, "pause"), median_of(steps, "copy")
    print(f"  pause {pause:.3f} s; the first, which is also verified, {steps[0]['pause']:.2f} s")
    print(f"  ceiling: one copy {copy:.3f} s")
    each = steps[0]["ask"] / len(QWEN3)
    print(f"  the first call to stage, which rehearses: {each * 1e3:.1f} ms for each tensor")
    targets = Targets()
    targets.at_most("the pause against one copy", pause / copy, 1.5)
    return int(targets.missed)


if __name__ == "__main__":
    sys.exit(main())
