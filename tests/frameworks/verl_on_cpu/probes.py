"""What tests run inside verl's actors, each of which takes the worker first, and its servers."""

import os

import torch

from tests.frameworks import vllm_ranks
from tests.frameworks.reference import PROMPT
from tests.frameworks.trainers.wire import Wire


def rebuild(worker, config, sockets):
    """As a new job would have it. A new process would take most of a test's time."""
    from .platform import prepare_actor

    prepare_actor()
    torch.manual_seed(worker.rank)
    os.environ["RDMAD_SOCKET"] = sockets[worker.rank]
    if hasattr(worker, "checkpoint_engine"):
        worker.checkpoint_engine._connection.close()
    worker.config = config
    worker._Worker__dispatch_dp_rank.clear()
    worker._Worker__collect_dp_rank.clear()


def prepare_megatron(_):
    from . import megatron_engine

    megatron_engine.install()


def _forward(engine, tokens, **options):
    with torch.autocast("cpu", torch.bfloat16):
        return engine.module(input_ids=tokens, use_cache=False, **options)


def train(worker):
    """One step of verl's optimizer, which moves every weight that it trains."""
    engine, tokens = worker.actor.engine, torch.randint(1000, (1, 32))
    with engine.train_mode():
        engine.optimizer_zero_grad()
        _forward(engine, tokens, labels=tokens).loss.backward()
        engine.optimizer_step()


@torch.no_grad()
def logprobs(worker, tokens):
    """Of those that follow PROMPT."""
    engine = worker.actor.engine
    with engine.eval_mode():
        logits = _forward(engine, torch.tensor([PROMPT + tokens])).logits
    return pick(logits, tokens)


def pick(logits, tokens):
    rows = logits[0, len(PROMPT) - 1 : -1].float().log_softmax(-1)
    return [row[token].item() for row, token in zip(rows, tokens, strict=True)]


def gather(worker, path):
    """Saves what verl itself would send to a rollout."""
    whole = {name: t.clone() for name, t in worker.actor.engine.get_per_tensor_param()[0]}
    if worker.rank == 0:
        torch.save(whole, path)


def on_megatron(worker, name, *arguments):
    from . import megatron_engine

    return getattr(megatron_engine, name)(worker.actor.engine, *arguments)


def call_it_another_engine(worker):
    vars(worker.actor.engine.engine_config)["strategy"] = "veomni"


def watch_wire(worker):
    """Of the calls of `update_weights`. A wire sees one thread, and a probe may be on another."""
    worker.wire, update = Wire(), worker.update_weights

    async def watched(*arguments, **options):
        with worker.wire:
            return await update(*arguments, **options)

    worker.update_weights = watched


def read_wire(worker):
    del worker.update_weights
    return worker.wire.bytes


def vllm_state(worker):
    parameters = worker.model_runner.get_model().named_parameters()
    return {name: repr(vllm_ranks._digest(parameter)) for name, parameter in parameters}


def vllm_save(worker, folder):
    parameters = worker.model_runner.get_model().named_parameters()
    torch.save({name: each.data for name, each in parameters}, f"{folder}/{worker.rank}.pt")


def vllm_load(worker, path):
    """With vLLM's own loader."""
    worker.model_runner.get_model().load_weights(torch.load(path).items())


def vllm_staged_bytes(worker):
    """None unless this rank has all of a version's slices."""
    rank = vars(worker.model_runner.get_model()).get("_rdmad")
    pending = rank and rank.updater._stager.pending
    if not (pending and all(staged.ready() for staged in pending.stages())):
        return None
    return sum(staged.wait().bytes for staged in pending.stages())
