"""A reshard from FSDP to tensor parallelism, between modelled machines of eight GPUs."""

import collections

import pytest

from tests.doubles.hosts import Gpu, efa, infiniband, roce
from tests.doubles.topology import Pcie
from tests.gpu.device_array import DeviceArray
from tests.gpu.real_model import each, pull, push, size_of, start_job
from tests.hardware.lab import by_name, codes
from tests.system.helpers import unless_sanitized

PROBE_BYTES = 32 * 1024


def model_of(mebibytes, cut=1):
    """A trainer cuts it by rows, and a server by columns, so every GPU reads from every other."""
    return {f"w{i}": ((1024, 8192), cut) for i in range(mebibytes // 16)}


def gpus(switches):
    return [Gpu(switch=switch) for switch in switches]


def p4de():
    def nics(_node):
        fields = {"wiring": "p4d in one group", "native_write": False}
        return [efa(f"rdmap{16 * (i + 1)}s27", switch=i, **fields) for i in range(4)]

    return nics, {"gpus": gpus(i // 2 for i in range(8))}


def p5():
    def nics(_node):
        return [efa(f"rdmap{79 + i}s0", switch=i // 4) for i in range(32)]

    return nics, {"gpus": gpus(range(8)), "pcie": Pcie(8)}


def erdma():
    """A virtual machine with a NIC for each socket, and no switch to be seen."""

    def nics(node):
        fields = {"driver": "erdma", "dma_buf": False, "gbps": 100}
        return [roce(f"erdma_{i}", f"10.0.0.{10 * node + i}", switch=i, **fields) for i in (0, 1)]

    facts = {"pcie": Pcie(2, is_hidden=True), "peermem": True}
    return nics, facts | {"gpus": gpus(i // 4 for i in range(8))}


def ten_ports(node, make):
    """One for each GPU, and on each socket one for storage, which is as fast."""
    return [make(f"mlx5_{switch}", node, switch) for switch in range(10)]


OF_GPUS = (0, 1, 2, 3, 5, 6, 7, 8)


def roce_ports(**fields):
    def make(name, node, switch):
        return roce(name, f"10.{switch}.0.{node}", switch=switch, **fields)

    return lambda node: ten_ports(node, make), {"gpus": gpus(OF_GPUS), "pcie": Pcie(10)}


def roce_rails():
    return roce_ports()


def roce_with_spines():
    return roce_ports(router="spines")


def infiniband_vm():
    def make(name, _node, switch):
        return infiniband(name, "ib" if switch in OF_GPUS else "storage", switch=switch)

    pcie = Pcie(10, is_hidden=True, is_in_nccl_file=True)
    return lambda node: ten_ports(node, make), {"gpus": gpus(OF_GPUS), "pcie": pcie}


def traffic(host, word):
    """The bytes of weights, by NIC, or by NIC and GPU."""
    totals = collections.Counter()
    for nic, size, *rest in host.log(word):
        if int(size) != PROBE_BYTES:
            totals[(nic, int(rest[0])) if word.endswith("gpu") else nic] += int(size)
    return totals


def check_paths(host, word):
    """Returns how much went by GPUDirect, all of which stayed under one switch."""
    direct = traffic(host, word)
    assert [(n, g) for n, g in direct if host.nics[n].switch != host.gpus[g].switch] == []
    return direct.total()


def check_balance(host, word):
    loads = traffic(host, word)
    switches = {gpu.switch for gpu in host.gpus}
    assert set(loads) == {name for name, nic in host.nics.items() if nic.switch in switches}
    assert min(loads.values()) >= 0.8 * max(loads.values()), loads


def make_rails(rank, serving):
    """A pull waits only so long for its rails, and a few cores take longer to make p5's 256."""
    tiny = {"w": DeviceArray(rank.memory, lambda flat: flat[:64])}
    rank.client.pull("tiny", tiny) if serving else rank.client.push("tiny", tiny).wait_committed()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "machine",
    [
        p4de,
        pytest.param(
            p5,
            marks=[
                pytest.mark.long,
                unless_sanitized("makes 64 polling threads miss their probes"),
            ],
        ),
        erdma,
        roce_rails,
        roce_with_spines,
        infiniband_vm,
    ],
)
def test_each_gpu_uses_its_own_nics_at_both_ends(lab, engine, machine):
    nics, facts = machine()
    nodes = lab.pair(nics, "--delta=never", **facts)
    # The first step is packed by the holder, and the second is read in place. Each pair of GPUs
    # needs a piece for each of their NICs, and the double is too slow to move that twice on p5.
    model, steps = (model_of(512), [1]) if machine is p5 else (model_of(32), [1, 2])
    trainers, servers = start_job(engine, nodes, 8, model)
    if machine is p5:
        trainers[0].call(make_rails, False)
        for server in servers:
            server.call(make_rails, True)
    for step in steps:
        each(trainers, push, step)
        # The double's GPUs share a few cores, and would seem to hang under all that at once.
        for ranks in [[server] for server in servers] if machine is p5 else [servers]:
            assert {why for _, why in each(ranks, pull, step)} == {""}
    assert [rank.take_warnings() for rank in trainers + servers] == [[]] * 16

    holder, reader = (node.host for node in nodes)
    assert check_paths(holder, "from_gpu") >= len(steps) * size_of(model)
    assert check_paths(reader, "to_gpu") >= len(steps) * size_of(model)
    check_balance(holder, "served")
    check_balance(reader, "read")

    devices = by_name(nodes[1].ctl("devices"))
    for_storage = {name for name, port in devices.items() if "storage-port" in codes(port)}
    assert for_storage == ({"mlx5_4:1", "mlx5_9:1"} if len(reader.nics) == 10 else set())


def test_replicas_share_one_fetch_and_each_brings_its_part(lab, engine):
    nics, facts = roce_with_spines()
    nodes = lab.pair(nics, "--delta=never", **facts)
    whole = model_of(48, cut=None)
    trainers, servers = start_job(engine, nodes, 4, whole)
    reader, loads = nodes[1].host, []
    for step in (1, 2, 3):  # The first shows who reads.
        before = traffic(reader, "read")
        each(trainers, push, step)
        assert each(servers, pull, step) == [(1, "")] * 4
        loads.append(sorted((traffic(reader, "read") - before).values()))
    assert loads == [[size_of(whole)]] + [[size_of(whole) // 4] * 4] * 2
    check_paths(reader, "to_gpu")


def test_on_isolated_rails_a_gpu_with_no_nvlink_goes_through_the_host(lab, engine):
    nics, facts = roce_rails()
    for gpu in facts["gpus"]:
        gpu.linked = False
    nodes, model = lab.pair(nics, **facts), model_of(16)
    trainers, servers = start_job(engine, nodes, 2, model)
    each(trainers, push, 1)
    assert all("[gpu-far]" in why for _, why in each(servers, pull, 1))
    assert [rank.take_warnings() for rank in servers] == [[], []]
    assert check_paths(nodes[0].host, "from_gpu") == size_of(model) // 2
