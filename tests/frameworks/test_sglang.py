"""SGLang's own Llama, its loader and its weight updater, on two tensor-parallel ranks."""

import dataclasses
import os
import sys
import types

import safetensors.torch
import torch
import transformers

import rdmad.sglang
from tests.python.helpers import same
from tests.python.ranks import Ranks


def start_sglang():
    # Without its own kernels it imports vLLM's, for a forward pass, which is not run here.
    sys.modules["vllm._custom_ops"] = types.SimpleNamespace(rotary_embedding=None)
    from sglang.srt import distributed, runtime_context
    from sglang.srt.server_args import ServerArgs

    # It makes an NCCL communicator even here, unless its own CPU kernels are built.
    make = distributed.parallel_state.init_model_parallel_group
    distributed.parallel_state.init_model_parallel_group = lambda *args, **options: make(
        *args, **options | {"use_pynccl": False, "use_custom_allreduce": False}
    )
    rank = torch.distributed.get_rank()
    arguments = ServerArgs(model_path="dummy", device="cpu", tp_size=2)
    runtime_context.publish(
        arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=rank)
    )
    distributed.init_distributed_environment(2, rank, local_rank=rank, backend="gloo")
    distributed.initialize_model_parallel(backend="gloo")


def update(socket, folder):
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.models.llama import LlamaForCausalLM

    os.environ["RDMAD_SOCKET"] = str(socket)
    torch.set_default_dtype(torch.bfloat16)
    config = transformers.AutoConfig.from_pretrained(folder)
    model, expected = LlamaForCausalLM(config), LlamaForCausalLM(config)
    expected.load_weights(safetensors.torch.load_file(folder / "model.safetensors").items())

    fields = {field.name: None for field in dataclasses.fields(WeightUpdater)}
    del fields["weight_scope"]
    fields |= {"device": "cpu", "get_model": lambda: model}
    updater = WeightUpdater(**fields | {"custom_weight_loaders": [rdmad.sglang.LOAD_FORMAT]})
    for install in (False, True):
        request = rdmad.sglang.request("policy", 1, install=install)
        assert updater.update_weights_from_tensor(request, rdmad.sglang.LOAD_FORMAT)[0]
        assert same(dict(model.named_parameters()), dict(expected.named_parameters())) == install
    report = rdmad.sglang._updaters[model].install(rdmad._serving.updater.Request())
    return report.bytes


def test_each_rank_loads_its_half(pair, checkpoints, tmp_path):
    node, trainer = pair
    model_bytes = trainer.ctl("push", "policy", checkpoints[1])["bytes"]
    with Ranks(2, tmp_path / "store") as ranks:
        ranks.run(start_sglang)
        fetched = ranks.run(update, node.socket, checkpoints[1])
    assert all(0.5 <= count / model_bytes < 0.51 for count in fetched)
