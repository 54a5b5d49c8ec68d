import pytest

from tests.guests import qemu
from tests.needs import missing
from tools import weights

# The first rail's are unequal on purpose: they give RoCE MTUs of 4096 and 1024.
LINK_MTUS = (4200, 1500)


@pytest.fixture(scope="package")
def guests(tmp_path_factory):
    if reason := qemu.why_unavailable():
        missing(reason)
    with qemu.boot_pair(tmp_path_factory.mktemp("guests"), LINK_MTUS) as pair:
        yield pair


@pytest.fixture(scope="package")
def model(guests):
    tensors = weights.random_transformer(layers=2, hidden=384)
    weights.save(guests[0].shared / "model.safetensors", tensors)
    return tensors
