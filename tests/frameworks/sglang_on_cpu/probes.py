"""What tests run inside a server: in its ranks, by `Server.call`, or before it starts."""

import itertools
import time
import types

import torch
import xxhash


def _list_tensors(scheduler):
    """Every parameter and buffer, and whatever has been derived from them."""
    models = {"target": scheduler.tp_worker.model_runner.model}
    if (worker := scheduler.draft_worker) is not None:
        inner = getattr(worker, "draft_worker", None)
        models["draft"] = (inner.draft_runner if inner else worker.model_runner).model
    for role, model in models.items():
        for path, layer in model.named_modules(prefix=role):
            if wrapper := getattr(vars(layer).get("quant_method"), "wrapper", None):
                yield f"{path}.wrapper", wrapper.storage[0]
            tables = layer._parameters, layer._buffers, vars(layer)
            for key, value in itertools.chain(*(table.items() for table in tables)):
                if isinstance(value, torch.Tensor):
                    yield f"{path}.{key}", value
                elif key.endswith("_scale_float") and value is not None:
                    yield f"{path}.{key}", torch.tensor(value)


def digests(scheduler):
    def digest(tensor):
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(tensor.dtype), tuple(tensor.shape), tensor.stride(), xxhash.xxh64_hexdigest(data)

    return {name: digest(tensor) for name, tensor in _list_tensors(scheduler)}


def addresses(scheduler):
    """A CUDA graph would have recorded these."""
    tensors = _list_tensors(scheduler)
    return {name: tensor.data_ptr() for name, tensor in tensors if not name.endswith("_float")}


def count_running(scheduler):
    batches = getattr(scheduler, "running_mbs", None) or [scheduler.running_batch]
    return sum(len(batch.reqs) for batch in batches)


def is_draining(scheduler):
    return scheduler.rdmad._is_draining


def is_unfit(scheduler):
    return scheduler.rdmad._is_unfit


def count_held(scheduler):
    return len(scheduler.rdmad._gate._held)


def is_paused(scheduler):
    return scheduler.rdmad._scheduler.is_paused


def pause_after_next_step(scheduler):
    from sglang.srt.managers.io_struct import PauseGenerationReqInput

    def run_and_pause(*args):
        del scheduler.run_batch
        scheduler.pause_generation(PauseGenerationReqInput(mode="in_place"))
        return scheduler.run_batch(*args)

    scheduler.run_batch = run_and_pause


def record_steps(scheduler):
    """From now on, notes at each forward pass a weight that every rank has."""
    model = scheduler.tp_worker.model_runner.model
    scheduler.steps = []
    model.model.norm.register_forward_pre_hook(
        lambda norm, _: scheduler.steps.append(tuple(norm.weight[:8].tolist()))
    )


def list_steps(scheduler):
    return scheduler.steps


def count_adapters(scheduler):
    manager = scheduler.tp_worker.model_runner.lora_manager
    return len(manager.loras.keys() | manager.configs.keys())


def fail_next_adapter_in_copy(scheduler, index):
    manager = scheduler.tp_worker.model_runner.lora_manager

    def fail(*_):
        del manager.load_lora_weights_from_tensors
        raise MemoryError("a test says so")

    if scheduler.rdmad._scheduler.replica_index == index:
        manager.load_lora_weights_from_tensors = fail


def rebalance(scheduler, experts):
    """As its load balancer does once it has chosen where the experts go."""
    from sglang.srt.eplb.expert_location import ExpertLocationMetadata
    from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater

    runner = scheduler.tp_worker.model_runner
    given = [runner.server_args] if hasattr(runner, "update_expert_location") else []
    places = ExpertLocationMetadata.init_by_mapping(*given, runner.model_config, experts)
    mover = ExpertLocationUpdater()
    mover._first_execution = False  # It would empty a GPU's cache.
    weights, layers = runner.model.routed_experts_weights_of_layer, list(range(len(experts)))
    mover.update(weights, places, layers, nnodes=1, rank=torch.distributed.get_rank())


def fail_next_conversion(scheduler):
    """On the last rank, once the weights have been written."""
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        method = scheduler.tp_worker.model_runner.model.model.layers[-1].mlp.down_proj.quant_method

        def fail(_):
            del method.process_weights_after_loading
            raise torch.OutOfMemoryError("a test says so")

        method.process_weights_after_loading = fail


def fail_next_conversion_in_copy(scheduler, index):
    if scheduler.rdmad._scheduler.replica_index == index:
        fail_next_conversion(scheduler)


def pretend_graphs_are_captured(scheduler):
    """The server cannot generate afterwards."""
    runner = scheduler.tp_worker.model_runner
    name = "graph_runner" if hasattr(runner, "graph_runner") else "decode_cuda_graph_runner"
    setattr(runner, name, types.SimpleNamespace())


def forbid_direct_updates(scheduler):
    """As some layers do. It notes the names that the loader gets, other than in a rehearsal."""
    model = scheduler.tp_worker.model_runner.model
    model.model.norm._direct_weight_update_error = "a test says so"
    load, scheduler.loaded = model.load_weights, set()

    def note(weights):
        for name, tensor in weights:
            if type(tensor) is torch.Tensor:
                scheduler.loaded.add(name)
            yield name, tensor

    model.load_weights = lambda weights: load(note(weights))


def list_loaded(scheduler):
    return scheduler.loaded


def pretend_to_be_on_rocm(scheduler):
    torch.version.hip = "7.0"


def pretend_to_be_on_an_npu(scheduler):
    scheduler.tp_worker.model_runner.device = "npu"


def pretend_a_store_is_attached(scheduler):
    scheduler.enable_hicache_storage = True


def pace_steps(scheduler, seconds):
    """Keeps a request in flight for as long as a test needs."""
    scheduler.step_seconds = seconds


def allow_pacing():
    from sglang.srt.managers.scheduler import Scheduler

    run_batch, on_idle = Scheduler.run_batch, Scheduler.on_idle

    def run_slowly(scheduler, *args, **options):
        time.sleep(getattr(scheduler, "step_seconds", 0))
        return run_batch(scheduler, *args, **options)

    def rest(scheduler):
        time.sleep(0.005)  # Or an idle server would spin, on cores that the test needs.
        on_idle(scheduler)

    Scheduler.run_batch, Scheduler.on_idle = run_slowly, rest


def mock_memory_saver():
    """In place of torch_memory_saver, which needs a GPU: released weights come back as NaN."""
    from sglang.srt.managers.scheduler import Scheduler

    class Saver:
        enabled = True

        def __init__(self, scheduler):
            self._scheduler = scheduler

        def pause(self, tag):
            model = self._scheduler.tp_worker.model_runner.model
            is_lost = tag == "weights" and not self._scheduler.server_args.enable_weights_cpu_backup
            for parameter in model.parameters() if is_lost else ():
                parameter.data.fill_(torch.nan)

        def resume(self, tag):
            pass

    init = Scheduler.init_watch_dog_memory_saver_input_blocker

    def init_with_mock(scheduler):
        init(scheduler)
        scheduler.memory_saver_adapter = Saver(scheduler)

    Scheduler.init_watch_dog_memory_saver_input_blocker = init_with_mock


def mock_current_device():
    """0.5.12's Qwen3-Next builds a norm on the current GPU."""
    torch.cuda.current_device = lambda: "cpu"


def give_kv_scales():
    """As a quantised Llama's attention has, and Qwen3's does not."""
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.layers.radix_attention import RadixAttention

    init, config = RadixAttention.__init__, Fp8Config(True, "static")
    RadixAttention.__init__ = lambda *args, **more: init(*args, **more | {"quant_config": config})


def mock_packed_experts():
    """In place of a GPU kernel's shuffle, which like this one cannot be done twice."""
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    def shuffle(_, layer):
        layer.w13_weight.data.copy_(layer.w13_weight.data.roll(1, dims=1))

    UnquantizedFusedMoEMethod.process_weights_after_loading = shuffle


def mock_marked_experts():
    """The same shuffle, by a conversion that notes that it is done."""
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    def shuffle_once(_, layer):
        if not getattr(layer.w13_weight, "is_shuffled", False):
            layer.w13_weight.data.copy_(layer.w13_weight.data.roll(1, dims=1))
            layer.w13_weight.is_shuffled = True

    UnquantizedFusedMoEMethod.process_weights_after_loading = shuffle_once


def mock_wrapped_experts():
    """A conversion that keeps its result, and its note that it is done, on its own object."""
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    def wrap_once(method, layer):
        if not getattr(method, "is_done", False):
            packed = layer.w13_weight.data.roll(1, dims=1)
            method.wrapper = types.SimpleNamespace(storage=(packed,))
            method.is_done = True

    UnquantizedFusedMoEMethod.process_weights_after_loading = wrap_once


def convert_fp8_for_cutlass():
    """As on an H100. The other way needs a kernel."""
    from sglang.srt.layers.quantization import fp8

    fp8.cutlass_fp8_supported = lambda: True
