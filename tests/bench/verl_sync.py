"""verl's sync through rdmad, shard to shard, beside the path that gathers. It runs under Ray."""

import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from tests.bench.engine import QWEN3_CONFIG
from tests.bench.peers.isolation import has_only_loopback
from tests.bench.targets import WARM_UPS, Targets, median_of
from tests.frameworks.checkpoints import Checkpoints
from tests.frameworks.verl_on_cpu import Driver, probes

STEPS = WARM_UPS + 5
# Qwen3-0.6B, cut down so that the gathering path's copies in fp32 fit in memory.
CONFIG = QWEN3_CONFIG | {"num_hidden_layers": 12, "vocab_size": 32_000}
BACKEND = "actor_rollout_ref.rollout.checkpoint_engine.backend=rdmad"
SETTINGS = [
    "actor.strategy=fsdp2",
    "rollout.free_cache_engine=false",  # Sleep is a double here, whose time would mean nothing.
]
ROWS = {
    "snapshot": "the largest snapshot of an actor",
    "collectives": "in an actor's collectives",
    "network": "from the actors' nodes to the rollout's",
    "fetch": "what a rollout rank takes in",
    "actors": "the actors stand still",
    "rollout": "generation stands still",
    "call": "the whole call of update_weights",
}
_TIMES = ("actors", "rollout", "call")


def _time_sends(worker):
    engine = worker.checkpoint_engine
    send = engine.send_weights

    async def timed(*arguments, **options):
        began = time.perf_counter()
        await send(*arguments, **options)
        worker.send_seconds = time.perf_counter() - began

    engine.send_weights = timed


def _last_send(worker):
    return worker.send_seconds


@torch.no_grad()
def _fill(worker, value):
    for parameter in worker.actor.engine.module.parameters():
        parameter.fill_(value)


def _holds(worker, value):
    return all(bool((each == value).all()) for each in worker.model_runner.get_model().parameters())


def _step(job, step):
    value = (1 + step / 128) * 4.0**step  # Both of its bytes in bf16 change in every step.
    job.on_actors(_fill, value)
    time.sleep(0.5)  # The daemons prepare the next version's memory.
    before = [daemon.bytes_sent() for daemon in job.actor_daemons]
    seconds = job.sync(step)["seconds"]
    assert all(job.on_server("on_ranks", _holds, value))
    sent = [d.bytes_sent() - then for d, then in zip(job.actor_daemons, before, strict=True)]
    stop = job.on_server("last_stop")
    return {
        "snapshot": max(sent),  # Each is read once, in full.
        "network": sum(sent),
        "fetch": max(staged or sum(sent) for staged in stop["staged_bytes"]),
        "actors": max(job.on_actors(_last_send)),
        "rollout": stop["seconds"],
        "call": seconds,
    }


def measure(job, folder, *, gather):
    choice = f"+rollout.checkpoint_engine.engine_kwargs.rdmad.gather={gather}"
    job.configure(folder, [BACKEND], [*SETTINGS, choice])
    job.add_replica()
    job.on_actors(_time_sends)
    job.on_actors(probes.watch_wire)  # It slows torch down, so it sees only a warm-up.
    steps = [_step(job, 0)]
    collectives = max(job.on_actors(probes.read_wire))
    steps += [_step(job, step) for step in range(1, STEPS)]
    job.remove_replicas()
    return {key: median_of(steps, key) for key in steps[0]} | {"collectives": collectives}


def _save_model(root):
    """Returns its folder, and its size in bf16."""
    folder = Checkpoints(root).without_weights("qwen3")  # For a tokenizer.
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**CONFIG)).bfloat16()
    model.save_pretrained(folder)
    return folder, sum(parameter.nbytes for parameter in model.parameters())


def main():
    if not has_only_loopback():
        raise SystemExit("Ray runs only where there is just loopback. Use ./dev bench verl.")
    with tempfile.TemporaryDirectory() as root, Driver("vllm") as job:
        folder, size = _save_model(Path(root))
        ours, gathered = (measure(job, folder, gather=gather) for gather in (False, True))
    print(f"verl on the CPU: two FSDP2 actors to vLLM at TP 2, {size / 1e6:.0f} MB in bf16")
    print(f"  {'':42}{'shard to shard':>16}{'gathered':>12}")
    for key, title in ROWS.items():
        a, b = (
            f"{f[key]:.3f} s" if key in _TIMES else f"{f[key] / 1e6:.0f} MB"
            for f in (ours, gathered)
        )
        print(f"  {title:42}{a:>16}{b:>12}")
    targets = Targets()
    for key in ("actors", "rollout"):
        targets.at_most(f"{ROWS[key]}, against gathering", ours[key] / gathered[key], 0.25)
    return int(targets.missed)


if __name__ == "__main__":
    from tests.bench import verl_sync  # Ray's processes find the probes by this name.

    sys.exit(verl_sync.main())
