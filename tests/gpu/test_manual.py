"""The block of docs/gpu.md, on the double."""

from tests.gpu.helpers import gpu_node


def read_without_memory(server):
    import types

    import torch

    import rdmad
    from tests.docs.examples import example
    from tests.gpu import torch_on_double
    from tests.python.helpers import same

    whole = torch.zeros(5120, 8192, dtype=torch.bfloat16)
    share = whole[:, 3 * 1024 : 4 * 1024].normal_()
    server.client.push("policy", {"o_proj.weight": whole}, version=7)
    loaded = {}

    def load_weights(pairs):
        for name, tensor in pairs:
            assert torch_on_double.is_on_device(tensor)
            loaded[name] = tensor.cpu()

    torch_on_double.install()
    example("docs/gpu.md", "rdmad.Wants(").run(
        rdmad=rdmad,
        torch=torch,
        client=server.client,
        rank=3,
        step=7,
        generate=lambda: None,
        model=types.SimpleNamespace(load_weights=load_weights),
    )
    return same(loaded, {"o_proj.weight": share})


def test_reading_without_memory(lab, engine):
    assert engine.start(gpu_node(lab, "solo")).call(read_without_memory)
