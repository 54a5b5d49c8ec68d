"""Real torch.distributed processes, kept for many tests because they are slow to start."""

import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=60), world_size=size, rank=rank
    )
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


class Ranks:
    def __init__(self, size, store):
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=(rank, size, store, theirs)))
            self._processes[-1].start()
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def run(self, function, *arguments):
        """Calls a module's function on every rank, and returns the results."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results, errors = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return list(results)
