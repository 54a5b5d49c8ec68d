"""An engine's update on the double: how its bytes reach the GPU. The loaders are our own."""

import pytest

from tests.gpu.helpers import gpu_node, launches


def start(rank, socket, loader, device):
    import os

    import torch

    from rdmad._serving.engine import Engine
    from rdmad._serving.updater import Updater
    from tests.gpu import torch_on_double
    from tests.python.serving import loaders

    class OnDouble(Engine):
        def destinations(self):
            return self.slots() if self.device.type == "cuda" else {}

    OnDouble.device = torch.device(device)
    os.environ["RDMAD_SOCKET"] = str(socket)
    torch_on_double.install()
    rank.kind, model = getattr(loaders, loader), getattr(loaders, loader)()
    for name, slot in list(model.named_parameters()):
        model._parameters[name] = torch_on_double.empty(slot.shape, slot.dtype)
    rank.updater = Updater(OnDouble(model))


def update(rank, version):
    """Returns the share that was staged on the GPU."""
    from tests.gpu import torch_on_double
    from tests.python.helpers import commit, same
    from tests.python.serving.loaders import NEWEST, checkpoint, cold

    commit(rank.client, checkpoint(version))
    rank.updater.stage(NEWEST, wait=True)
    with torch_on_double.Emulation():
        report = rank.updater.install(NEWEST)
    served = {name: slot.cpu() for name, slot in rank.updater.engine.slots().items()}
    assert same(served, dict(cold(rank.kind(), checkpoint(version)).named_parameters()))
    return report.gpu_bytes / report.bytes


def pageable_copies(node):
    return [entry for entry in node.host.log("memcpy") if entry[-1] == "pageable"]


@pytest.mark.parametrize("budget", ["1GiB", "0"], ids=["on_the_gpu", "pinned"])
@pytest.mark.parametrize(("loader", "routes"), [("Half", 1), ("Joins", 2)])
def test_an_update_copies_nothing_from_pageable_memory(lab, engine, budget, loader, routes):
    node = gpu_node(lab, "solo", f"--gpu-memory={budget}")
    server = engine.start(node)
    server.call(start, node.socket, loader, "cuda:0")
    server.call(update, 1)  # Its proof brings the weights back to the host.
    copies, launched = len(pageable_copies(node)), len(launches(node.host, server.process))
    server.call(update, 2)
    assert pageable_copies(node)[copies:] == []
    assert len(launches(node.host, server.process)) - launched == routes


def test_host_tensors_would_show_as_pageable(lab, engine):
    """So the test above can fail."""
    node = gpu_node(lab, "solo")
    server = engine.start(node)
    server.call(start, node.socket, "Half", "cpu")
    server.call(update, 1)
    assert len(pageable_copies(node)) >= 4
