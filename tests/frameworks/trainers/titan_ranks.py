"""torchtitan's own trainer and generator, on CPU ranks. Import it only in a rank: it patches torch.

The trainer is built by its constructor. The generator's constructor would start vLLM on a GPU, so
its model is built here as vLLM's wrapper would build it, but with the trainer's attention layers.
What stands in for a GPU: the device type, the memory monitor, pinned memory and the stream.
"""

import asyncio
import importlib.metadata
import os
import threading
import types
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed._state_dict_utils import _create_cpu_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.tools import utils

from rdmad.torchstore._store import Store
from tests.frameworks.trainers.wire import Wire

utils.device_type, utils.device_module = "cpu", mock.MagicMock(current_device=lambda: 0)
utils.get_local_device = lambda: torch.device("cpu")
_empty_like = torch.empty_like
torch.empty_like = lambda *args, pin_memory=False, **kwargs: _empty_like(*args, **kwargs)
torch.accelerator.current_stream = mock.Mock()

from torchtitan import config as configs  # noqa: E402
from torchtitan import training_engine  # noqa: E402
from torchtitan.components import optim  # noqa: E402
from torchtitan.components.loss import CrossEntropyLoss  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed.parallelism_context import ParallelismContext  # noqa: E402
from torchtitan.models.deepseek_v3 import build_model_config  # noqa: E402
from torchtitan.rl.generator.generator import Generator  # noqa: E402
from torchtitan.rl.generator.parallelism import InferenceParallelismConfig  # noqa: E402
from torchtitan.rl.trainer.trainer import Trainer  # noqa: E402

training_engine.build_device_memory_monitor = lambda: mock.MagicMock(
    device_name="CPU",
    get_peak_stats=lambda: types.SimpleNamespace(max_reserved_gib=0.0, max_reserved_pct=0.0),
)

IS_0_4 = importlib.metadata.version("torchtitan").startswith("0.4.")
LENGTH = 2048  # The trainer's default.
rank = types.SimpleNamespace()


def weight(name, step, like):
    """This rank's share of a tensor that any process can make."""
    seed = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    whole = torch.randn(like.shape, generator=seed)
    if not isinstance(like, DTensor):
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def start_trainer(sockets, folder, parallelism):
    os.environ["RDMAD_SOCKET"] = str(sockets[dist.get_rank()])
    parallelism = ParallelismConfig(**parallelism)
    adam = optim.AdamW.Config(pattern=".*", lr=1e-3)
    config = Trainer.Config(
        model=build_model_config("debugmodel", parallelism=parallelism, seq_len=LENGTH),
        parallelism=parallelism,
        optim=optim.Optim.Config(optimizer=optim.OptimizersContainer.Config(optimizers=[adam])),
        loss=CrossEntropyLoss.Config(),
    )
    dtypes = {"generator_dtype": "bfloat16"} if IS_0_4 else {"precision": configs.PrecisionConfig()}
    rank.trainer = Trainer(config, max_num_documents=4, output_dir=str(folder), **dtypes)
    asyncio.run(rank.trainer.initialize_torchstore_client())


def push(step):
    """Returns this rank's names, the bytes of its share in bf16, and what collectives carried."""
    share = {}
    for part in rank.trainer.engine.model_parts:
        state = {name: weight(name, step, like) for name, like in part.state_dict().items()}
        part.load_state_dict(state)
        share |= state
    wire = Wire()
    put = Store.put_state_dict

    def watched(*arguments):  # It runs on a thread of its own.
        with wire:
            put(*arguments)

    with mock.patch.object(Store, "put_state_dict", autospec=True, side_effect=watched) as spy:
        asyncio.run(rank.trainer.push_model_state_dict())
    assert spy.call_count == 1
    return set(share), sum(2 * local(tensor).numel() for tensor in share.values()), wire.bytes


def start_generator(socket, parallelism, mode):
    os.environ["RDMAD_SOCKET"] = str(socket)
    parallelism = InferenceParallelismConfig(**parallelism)
    config = build_model_config("debugmodel", parallelism=parallelism.to_training(), seq_len=LENGTH)
    rank.generator = Generator.__new__(Generator)
    if IS_0_4:
        _build_0_4(config, parallelism)
    else:
        _build_0_5(config, parallelism, mode)
    rank.loop = asyncio.new_event_loop()  # The actor's, which lasts.
    threading.Thread(target=rank.loop.run_forever, daemon=True).start()
    _call(rank.generator.initialize_torchstore_client(requester_index=0))


def _call(endpoint):
    return asyncio.run_coroutine_threadsafe(endpoint, rank.loop).result()


def _build_0_4(config, parallelism):
    from torchtitan.rl.generator.vllm import model_wrapper

    training = parallelism.to_training()
    topology = training_engine.dist_utils.DistributedTopology(dist.get_world_size())
    context = ParallelismContext.from_config(training, topology, dump_folder="")
    with context.activate_spmd(), torch.device("meta"):
        model = config.build()
    model = model.parallelize(
        parallelism_context=context,
        training=configs.TrainingConfig(),
        parallelism=training,
        local_compile_regions=[],
        activation_remat=None,
        dump_folder="",
    )
    model.set_keep_unsharded_storage(True)
    model.to_empty(device="cpu")
    rank.model, rank.layouts = model, _layouts_of(model)
    prefetched = _create_cpu_state_dict(model.state_dict())
    for module in model.modules():
        if isinstance(module, FSDPModule):
            model_wrapper._unshard_and_free_sharded_params(module)
    rank.generator._prefetched_model_state_dict = prefetched
    wrapper = types.SimpleNamespace(model=model)
    rank.load = lambda: model_wrapper.VLLMModelWrapper.load_state_dict(wrapper, prefetched)


def _build_0_5(config, parallelism, mode):
    from torchtitan.rl.generator import model as models

    model, _, frozen = models.build_inference_model(
        config, parallelism=parallelism, precision=configs.PrecisionConfig(), device="cpu"
    )
    rank.model, rank.layouts = model, _layouts_of(model)
    models._create_cpu_state_dict = lambda state, pin_memory: _create_cpu_state_dict(state)
    loader = models.ModelStateDictLoader(
        model,
        checkpointer_config=None,
        model_state_dict_load_mode=mode,
        frozen_param_keys=frozen,
        hf_assets_path="",
    )
    generator = rank.generator
    generator.config = types.SimpleNamespace(model_state_dict_load_mode=mode)
    generator._model_state_dict_transport = None
    generator._prefetched_model_state_dict = loader.prefetched_model_state_dict
    fetch = {
        "cpu_prefetch": generator._copy_prefetched_model_state_dict,
        "gpu_fetch": generator._fetch_model_state_dict_from_storage_volume,
    }
    rank.load = lambda: loader.load(fetch[mode])


def _layouts_of(model):
    """Once the model is loaded, FSDP has freed the tensors that show them."""
    return {name: torch.empty_like(tensor) for name, tensor in model.state_dict().items()}


def load(step):
    """Returns every name that the generator computes with, and those that are not that step's."""
    _call(rank.generator.prefetch_model_state_dict())
    rank.load()
    buffers = dict(rank.model.named_buffers())
    held = dict(rank.model.named_parameters()) | buffers
    wrong = []
    for name, like in rank.layouts.items():
        expected = local(weight(name, step, like))
        expected = expected if name in buffers else expected.bfloat16()
        if not torch.equal(local(held[name]).float(), expected.float()):
            wrong.append(name)
    return set(rank.layouts), wrong
