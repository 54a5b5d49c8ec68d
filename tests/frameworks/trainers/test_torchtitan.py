"""Unmodified torchtitan syncs its DeepSeek-V3 debug model through our TorchStore module."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.examples import example
from tests.python.ranks import Ranks

STAGES = {"pipeline_parallel_degree": 2, "data_parallel_shard_degree": 2, "num_pp_microbatches": 4}
EXPERTS = {"data_parallel_shard_degree": 4, "expert_parallel_degree": 2}
GENERATOR = {"tensor_parallel_degree": 2, "expert_parallel_degree": 2}


def after_the_recipe(command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = ["bash", "-ec", example("docs/trainers.md", "rdmad.torchstore", "sh").text + command]
    return subprocess.check_output(script, env=os.environ | {"PATH": path}, text=True).strip()


def test_only_the_recipe_hides_the_real_torchstore():
    assert "rdmad" not in Path(importlib.util.find_spec("torchstore").origin).parts
    program = "import torchstore as ts; from torchstore import RankRole; print(ts.__name__)"
    assert after_the_recipe(f"python -c '{program}'") == "rdmad.torchstore"


def in_rank(name, *arguments):
    ranks = importlib.import_module("tests.frameworks.trainers.titan_ranks")
    return getattr(ranks, name)(*arguments)


@pytest.fixture
def start_ranks(tmp_path_factory, monkeypatch):
    # multiprocessing gives a child this process's path, whatever PYTHONPATH says.
    monkeypatch.syspath_prepend(after_the_recipe('echo "$PYTHONPATH"').split(":")[0])
    return lambda count: Ranks(count, tmp_path_factory.mktemp("ranks") / "store")


def check_load(generator, step, names):
    assert generator.run(in_rank, "load", step) == [(names, [])] * 2


@pytest.mark.timeout(900)
def test_two_stages_of_two_fsdp_ranks_and_then_a_restart(cluster, start_ranks, tmp_path):
    reader, *nodes = (cluster.node(f"node-{i}", "--transports=tcp") for i in range(5))
    sockets = [node.socket for node in nodes]

    with start_ranks(4) as trainer, start_ranks(2) as generator:
        trainer.run(in_rank, "start_trainer", sockets, tmp_path, STAGES)
        generator.run(in_rank, "start_generator", reader.socket, GENERATOR, "cpu_prefetch")
        for step in (1, 2, 3):
            names, shares, carried = zip(*trainer.run(in_rank, "push", step), strict=True)
            assert names[0].isdisjoint(names[-1])
            assert carried == (0,) * 4
            if step == 1:  # Each rank has a node to itself, which holds only its snapshot.
                used = [node.ctl("status")["memory"]["used_bytes"] for node in nodes]
                assert used == pytest.approx(shares, abs=2 << 20)
            check_load(generator, step, set.union(*names))

    # That job was killed, and the next has another layout. Only 0.5 has gpu_fetch, which gets
    # straight into the parameters; 0.4 prefetches again.
    with start_ranks(4) as trainer, start_ranks(2) as generator:
        trainer.run(in_rank, "start_trainer", sockets, tmp_path, EXPERTS)
        generator.run(in_rank, "start_generator", reader.socket, GENERATOR, "gpu_fetch")
        for step in (4, 5):
            names = trainer.run(in_rank, "push", step)[0][0]
            check_load(generator, step, names)
