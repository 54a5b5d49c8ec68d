"""A small real RL loop: it teaches a language model to write digits.

Two FSDP2 ranks train in fp32 on one daemon. Two actors sample in bf16 on another. After every step,
each actor's weights are compared with the trainer's, bit for bit. With --kill-at, the trainer is
killed and resumes from an earlier checkpoint, while the actors stay up.
"""

import argparse
import contextlib
import hashlib
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rdmad

RANKS = 2  # The number of trainer ranks. Each has one actor that samples for it.
PROMPT = "My favourite number is"
SAMPLES = 8
NEW_TOKENS = 12


@dataclass
class Job:
    model: str
    steps: int
    learning_rate: float
    trainer_socket: str
    actor_socket: str
    folder: str
    queues: list[Any]
    kill_at: int | None
    resume_at: int = 0


@dataclass
class Rollout:
    tokens: list[list[int]]
    rewards: list[float]
    example: str
    pause: float
    digest: str
    changed: float  # The fraction of the elements that differ from the last step's.
    sent: float  # The fraction of the bytes that crossed between the daemons.


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def digest(tensors: Iterable[tuple[str, Any]]) -> str:
    hashed = hashlib.sha256()
    for name, tensor in tensors:
        hashed.update(name.encode())
        hashed.update(tensor.contiguous().view(torch.uint8).numpy())
    return hashed.hexdigest()


def act(rank: int, job: Job) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    prompt = tokenizer([PROMPT] * SAMPLES, return_tensors="pt")
    # The actor starts with random weights, so all that it knows comes from the trainer.
    config = transformers.AutoConfig.from_pretrained(job.model)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    with rdmad.connect(job.actor_socket) as client:
        updates = client.subscribe("policy", into=model)
        while True:
            staged = updates.wait()  # A server would poll() between batches instead.
            before = [tensor.clone() for tensor in model.parameters()]
            paused = time.perf_counter()
            pulled = staged.install()
            pause = time.perf_counter() - paused
            differing = sum(map(torch.count_nonzero, map(torch.ne, before, model.parameters())))
            changed, sent = (
                int(differing) / model.num_parameters(),
                pulled.wire_bytes / pulled.bytes,
            )

            tokens = model.generate(
                **prompt,
                do_sample=True,
                top_k=0,
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
                pad_token_id=tokenizer.eos_token_id,
            )
            texts = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
            weights = digest(model.state_dict().items())
            rewards = [reward(text) for text in texts]
            rollout = Rollout(tokens.tolist(), rewards, texts[0], pause, weights, changed, sent)
            job.queues[rank].put(rollout)


def train(rank: int, job: Job) -> None:
    rendezvous = f"file://{job.folder}/rendezvous-{job.resume_at}"
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=RANKS)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in [m for m in model.modules() if type(m).__name__ in model._no_split_modules]:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=job.learning_rate)
    checkpoint = f"{job.folder}/checkpoint"
    if job.resume_at > 0:
        dcp.load(model.state_dict(), checkpoint_id=checkpoint)

    with rdmad.connect(job.trainer_socket) as client:
        for step in range(job.resume_at, job.steps + 1):
            stalled = time.perf_counter()
            client.push("policy", model, version=step, dtype=torch.bfloat16)
            stall = time.perf_counter() - stalled

            rollout = job.queues[rank].get()
            weights = model.state_dict()
            if rollout.digest != digest((k, as_served(v)) for k, v in weights.items()):
                sys.exit(f"step {step}: actor {rank}'s weights differ from the trainer's")
            report(step, stall, rollout)
            if step + 1 == job.kill_at:
                dcp.save(weights, checkpoint_id=checkpoint)
            if step == job.kill_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            if step < job.steps:
                reinforce(model, optimizer, rollout)
    dist.destroy_process_group()


def as_served(tensor: Any) -> Any:
    """Returns what an actor should hold, computed by torch alone."""
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return whole.bfloat16() if whole.is_floating_point() else whole


def reinforce(model: Any, optimizer: Any, rollout: Rollout) -> None:
    tokens, rewards = torch.tensor(rollout.tokens), torch.tensor(rollout.rewards)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    logits = model(tokens[:, :-1]).logits[:, -NEW_TOKENS:]
    log_probabilities = logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None])
    (-advantages * log_probabilities.mean((1, 2))).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def report(step: int, stall: float, rollout: Rollout) -> None:
    ranks: list[Any] = [None] * RANKS
    dist.all_gather_object(ranks, (statistics.mean(rollout.rewards), stall, rollout.pause))
    rewards, stalls, pauses = zip(*ranks, strict=True)
    if dist.get_rank() == 0:
        print(
            f"step {step:2}  reward {statistics.mean(rewards):.3f}  "
            f"trainer stall {max(stalls) * 1e3:4.0f} ms  "
            f"inference pause {max(pauses) * 1e3:4.0f} ms  "
            f"changed {rollout.changed:6.1%}  sent {rollout.sent:6.1%}  "
            f"weights equal ({rollout.digest[:8]})  {rollout.example[:40]!r}",
            flush=True,
        )


def work(role: Callable[[int, Job], None], rank: int, job: Job) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    torch.manual_seed(rank)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    role(rank, job)


@contextlib.contextmanager
def processes(role: Callable[[int, Job], None], job: Job) -> Iterator[list[Any]]:
    spawn = mp.get_context("spawn")
    started = [spawn.Process(target=work, args=(role, rank, job)) for rank in range(RANKS)]
    try:
        for process in started:
            process.start()
        yield started
    finally:
        for process in filter(lambda process: process.pid, started):
            process.kill()
            process.join()


def run_trainer(job: Job, actors: list[Any]) -> None:
    """Returns when the trainer has finished, or has been killed as planned."""
    expected = 0 if job.kill_at is None else -signal.SIGKILL
    with processes(train, job) as ranks:
        while running := [rank for rank in ranks if rank.exitcode is None]:
            wait([process.sentinel for process in running + actors])
            if any(actor.exitcode is not None for actor in actors):
                sys.exit("an actor has failed")
            if any(rank.exitcode not in (None, expected) for rank in ranks):
                sys.exit("the trainer has failed")


def start_daemons(stack: contextlib.ExitStack, delta: str) -> tuple[str, str]:
    peers = {"listen": "127.0.0.1:0", "transports": "tcp", "delta": delta}
    trainer = stack.enter_context(rdmad.start(node_name="trainer", **peers))
    inference = rdmad.start(node_name="inference", join=trainer.address, **peers)
    return trainer.socket, stack.enter_context(inference).socket


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--delta", choices=["auto", "always", "never"], default="auto")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="from 2 to --steps")
    parser.add_argument(
        "--sockets", nargs=2, metavar=("TRAINER", "INFERENCE"), help="of daemons that are running"
    )
    flags = parser.parse_args()
    if flags.kill_at is not None and not 2 <= flags.kill_at <= flags.steps:
        parser.error(f"--kill-at is {flags.kill_at}; give a step from 2 to {flags.steps}")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    with contextlib.ExitStack() as stack:
        trainer, inference = flags.sockets or start_daemons(stack, flags.delta)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        queues = [mp.get_context("spawn").SimpleQueue() for _ in range(RANKS)]
        settings = flags.model, flags.steps, flags.learning_rate
        job = Job(*settings, trainer, inference, folder, queues, flags.kill_at)
        actors = stack.enter_context(processes(act, job))
        run_trainer(job, actors)
        if job.kill_at is not None:
            print(f"The trainer was killed, and resumes from step {job.kill_at - 1}.", flush=True)
            run_trainer(replace(job, kill_at=None, resume_at=job.kill_at - 1), actors)


if __name__ == "__main__":
    main()
