"""The other tests see a stale tensor only if it differs from step to step."""

import pytest
import torch

from tests.frameworks.checkpoints import weights
from tests.frameworks.models import MODELS


@pytest.mark.parametrize("model", MODELS)
def test_no_tensor_is_the_same_in_two_steps(model):
    old, new = weights(model, 0), weights(model, 1)
    assert len(old) > 20
    assert [name for name in old if torch.equal(old[name].float(), new[name].float())] == []
