"""An update that breaks off in vLLM leaves the last version, or says that it has not (WHOLE)."""

import pytest

import rdmad
from tests.frameworks.checkpoints import publish, weights
from tests.frameworks.vllm_ranks import MODES, differences
from tests.python.helpers import raises

MODEL = "qwen3-static-fp8"  # Its layers are in another layout while they are reloaded.


def fail_once_on_the_last_rank(worker):
    """In the last layer, and so after all the others have been written."""
    if worker.rank < worker.parallel_config.world_size - 1:
        return
    method = worker.model_runner.get_model().model.layers[-1].mlp.down_proj.quant_method

    def fail(_):
        del method.process_weights_after_loading
        raise MemoryError("planted")

    method.process_weights_after_loading = fail


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", ["tp1", pytest.param("tp2", marks=pytest.mark.short), "pp2"])
def test_every_rank_goes_back_to_the_last_version(vllm, daemon, layout, mode):
    cold = {step: vllm.cold(MODEL, step, layout) for step in (1, 2)}
    workers = vllm.start(MODEL, 0, layout, reload_mode=mode)
    addresses = workers.addresses()
    workers.call("rdmad_install", version=publish(daemon, weights(MODEL, 1)))
    version = publish(daemon, weights(MODEL, 2))
    workers.run(fail_once_on_the_last_rank)
    with raises(rdmad.Error, "planted"):
        workers.call("rdmad_install", version=version)
    assert differences(workers.state(), cold[1]) == []
    workers.call("rdmad_install", version=version)
    assert differences(workers.state(), cold[2]) == []
    assert differences(workers.addresses(), addresses) == []


@pytest.mark.parametrize("mode", MODES)
def test_with_none_to_go_back_to_the_next_update_mends_it(vllm, daemon, mode):
    cold = vllm.cold(MODEL, 1)
    workers = vllm.start(MODEL, reload_mode=mode)
    addresses, version = workers.addresses(), publish(daemon, weights(MODEL, 1))
    workers.run(fail_once_on_the_last_rank)
    with raises(rdmad.DataLossError, "planted"):
        workers.call("rdmad_install", version=version)
    workers.call("rdmad_install", version=version)
    assert differences(workers.state(), cold) == []
    assert differences(workers.addresses(), addresses) == []
