import pytest

from tests.doubles.hosts import Gpu
from tests.hardware.lab import one_roce


@pytest.mark.parametrize(("switch", "ordering"), [("", "relaxed"), ("off", "strict")])
def test_relaxed_ordering_covers_both_kinds_of_registration(lab, switch, ordering):
    host = lab.host(one_roce(1), gpus=[Gpu()])
    lab.doctor(host, RDMAD_RELAXED_ORDERING=switch)
    made = {(kind, how) for _, kind, how in host.log("ordering")}
    assert made == {("address", ordering), ("dma-buf", ordering)}
