"""Traffic class, service level, partition, queue pairs and relaxed ordering, on modelled hosts."""

import re

import pytest

from tests.doubles.hosts import Gid, infiniband, iwarp
from tests.hardware.lab import big_model, by_name, codes, finding, one_roce
from tests.system.helpers import run

LOSSLESS = 104


def one_infiniband(_node, **fields):
    return [infiniband("mlx5_0", **fields)]


def port_of(lab, nics, **variables):
    return by_name(lab.doctor(lab.host(nics), **variables)[1])["mlx5_0:1"]


def paths(node):
    """Returns the class, the level and the partition index of its newest queue pair."""
    return tuple(map(int, node.host.log("path")[-1][1:]))


class TestTrafficClass:
    @pytest.mark.parametrize("connector", [[], ["--rdma-cm"]], ids=["direct", "rdma_cm"])
    @pytest.mark.parametrize(
        ("holders", "readers", "lossless"),
        [
            (None, None, False),
            (LOSSLESS, None, True),
            (None, LOSSLESS, True),
            (LOSSLESS, 8, True),
            (8, LOSSLESS, False),
        ],
    )
    def test_weights_travel_in_the_holders_or_else_in_the_readers(
        self, lab, connector, holders, readers, lossless
    ):
        def node(name, number, given):
            flags = [f"--traffic-class={given}"] if given else []
            return lab.node(name, one_roce(number, lossless_class=LOSSLESS), *connector, *flags)

        trainer, reader = node("trainer", 1, holders), node("reader", 2, readers)
        assert lab.sync(trainer, reader).transports == {"verbs"}
        assert (reader.host.log("lost") == []) == lossless

    def test_on_iwarp_the_listener_passes_it_on(self, lab):
        def nics(node):
            return [iwarp("erdma_0", f"10.0.0.{node}")]

        trainer, reader = lab.pair(nics, "--traffic-class=0x68")
        assert lab.sync(trainer, reader).transports == {"verbs"}
        assert paths(trainer)[0] == paths(reader)[0] == LOSSLESS


@pytest.mark.parametrize(("flags", "transport"), [([], "tcp"), (["--service-level=3"], "verbs")])
def test_a_fabric_that_carries_only_one_service_level(lab, flags, transport):
    sync = lab.sync(*lab.pair(lambda node: one_infiniband(node, service_levels=[3]), *flags))
    assert sync.transports == {transport}


class TestPartitions:
    def pair(self, lab, theirs, ours, *flags, **options):
        tables = {1: theirs, 2: ours}
        return lab.pair(lambda node: one_infiniband(node, pkeys=tables[node]), *flags, **options)

    def test_a_limited_key_in_slot_0_is_passed_over_and_keys_match_by_value(self, lab):
        trainer, reader = self.pair(lab, [0x7FFF, 0x8005, 0, 0x8002], [0x7FFF, 0x8001, 0x8002])
        assert lab.sync(trainer, reader).transports == {"verbs"}
        assert (paths(trainer)[2], paths(reader)[2]) == (3, 2)

    @pytest.mark.parametrize(
        ("flags", "variables", "index"),
        [
            ([], {}, 0),
            (["--pkey=0x8002"], {"NCCL_IB_PKEY": "1"}, 2),
            (["--pkey=2"], {}, 2),
            ([], {"NCCL_IB_PKEY": "1"}, 1),
            ([], {"NCCL_IB_PKEY": "1", "NCCL_IB_PKEY_VALUE": "0x8002"}, 2),
        ],
    )
    def test_it_is_named_by_key_or_by_nccls_index(self, lab, flags, variables, index):
        table = [0xFFFF, 0x8001, 0x8002]
        trainer, reader = self.pair(lab, table, table, *flags, variables=variables)
        assert lab.sync(trainer, reader).transports == {"verbs"}
        assert paths(trainer)[2] == paths(reader)[2] == index

    def test_ports_that_share_none(self, lab):  # LOUD
        sync = lab.sync(*self.pair(lab, [0x7FFF, 0x8001], [0x7FFF, 0x8002]))
        assert sync.transports == {"tcp"}
        message = finding(sync.route, "partition-mismatch")["message"]
        assert "this one uses 0x8001, and the other 0x8002" in message

    @pytest.mark.parametrize(
        ("table", "variables", "text"),
        [
            ([0x7FFF], {}, "any partition; its table has 0x7fff"),
            (
                [0xFFFF, 3],
                {"RDMAD_PKEY": "0x8003"},
                "partition 0x8003 (RDMAD_PKEY)",
            ),
            ([0xFFFF, 0x8001], {"NCCL_IB_PKEY": "0x8001"}, "at index 32769 (NCCL_IB_PKEY)"),
        ],
    )
    def test_a_port_outside_the_partition_takes_no_other(self, lab, table, variables, text):
        port = port_of(lab, one_infiniband(1, pkeys=table), **variables)
        assert not port["usable"]
        assert text in finding(port, "partition-missing")["message"]

    def test_through_rdma_cm_it_is_that_of_an_ipoib_interface(self, lab):
        (nic,) = one_infiniband(1, pkeys=[0xFFFF, 0x8001], interface="ib0")
        nic.gids.append(Gid(1, "10.0.0.1"))  # The double puts it in the first partition.
        assert port_of(lab, [nic], RDMAD_RDMA_CM="1")["usable"]
        port = port_of(lab, [nic], RDMAD_RDMA_CM="1", RDMAD_PKEY="0x8001")
        assert "no address in partition 0x8001" in finding(port, "no-address")["message"]

    def test_roce_has_none_and_ignores_the_setting(self, lab):
        port = port_of(lab, one_roce(1), NCCL_IB_PKEY="1")
        assert (port["usable"], "pkey" in port["facts"]) == (True, False)


@pytest.mark.parametrize(
    ("nics", "flags", "variables", "count"),
    [
        (one_roce, [], {}, 2),
        (one_infiniband, [], {}, 1),
        (one_roce, [], {"NCCL_IB_QPS_PER_CONNECTION": "4"}, 4),
        (one_roce, [], {"NCCL_IB_QPS_PER_CONNECTION": "16"}, 8),
        (one_infiniband, ["--queue-pairs=3"], {"NCCL_IB_QPS_PER_CONNECTION": "4"}, 3),
    ],
)
def test_a_rail_spreads_over_its_queue_pairs(lab, nics, flags, variables, count):
    trainer, reader = lab.pair(nics, *flags, variables=variables)
    reader.host.change("mlx5_0", bytes_per_second=200_000_000)  # So that reads queue up.
    assert lab.sync(trainer, reader, big_model()).transports == {"verbs"}
    flows = {flow for _, size, flow in reader.host.log("read") if int(size) != 32 * 1024}
    assert len(flows) == count


@pytest.mark.parametrize(
    ("variables", "ordering"),
    [
        ({}, "relaxed"),
        ({"RDMAD_RELAXED_ORDERING": "off"}, "strict"),
        ({"NCCL_IB_PCI_RELAXED_ORDERING": "0"}, "strict"),
        ({"NCCL_IB_PCI_RELAXED_ORDERING": "2"}, "relaxed"),
        ({"NCCL_IB_PCI_RELAXED_ORDERING": "0", "RDMAD_RELAXED_ORDERING": "on"}, "relaxed"),
    ],
)
def test_relaxed_ordering(lab, variables, ordering):
    host = lab.host(one_roce(1))
    lab.doctor(host, **variables)
    assert {how for *_, how in host.log("ordering")} == {ordering}


@pytest.mark.parametrize("connector", [[], ["--rdma-cm"]], ids=["direct", "rdma_cm"])
def test_a_reader_keeps_within_the_holders_read_depth(lab, connector):
    pair = lab.pair(lambda node: one_roce(node, read_depth=2 if node == 1 else 16), *connector)
    assert lab.sync(*pair, big_model()).transports == {"verbs"}


class TestWhereSettingsComeFrom:
    def test_doctor_shows_what_is_in_force_and_why(self, lab, tmp_path):
        (tmp_path / ".nccl.conf").write_text(
            "# NCCL_IB_SL=1\nNCCL_IB_TC=8\nNCCL_IB_SL=0x5 # Gold\r\nNCCL_IB_SL=6\n"
        )
        variables = {"HOME": str(tmp_path), "NCCL_IB_TC": "106", "NCCL_IB_QPS_PER_CONNECTION": "2"}
        nics = [*one_roce(1), infiniband("mlx5_1", pkeys=[0x7FFF, 0x8001])]
        node = lab.node("node", nics, "--queue-pairs=4", variables=variables)
        text = run("rdmactl", "doctor", "--socket", node.socket)[1]
        table = text[text.index("SETTING") :].split("\n\n")[0].splitlines()[1:]
        assert [re.split(r"  +", row) for row in table] == [
            ["traffic-class", "106, from NCCL_IB_TC", "mlx5_0:1"],
            ["service-level", f"5, from NCCL_IB_SL in {tmp_path}/.nccl.conf", "mlx5_0:1, mlx5_1:1"],
            ["pkey", "0x8001, by default", "mlx5_1:1"],
            ["queue-pairs", "4, from --queue-pairs", "mlx5_0:1, mlx5_1:1"],
            ["relaxed-ordering", "on, by default", "mlx5_0:1, mlx5_1:1"],
        ]

    def test_nccl_conf_file_replaces_the_one_at_home(self, lab, tmp_path):
        (tmp_path / ".nccl.conf").write_text("NCCL_IB_TC=8\nNCCL_IB_SL=1\n")
        (tmp_path / "named").write_text("NCCL_IB_TC=16")
        port = port_of(lab, one_roce(1), HOME=str(tmp_path), NCCL_CONF_FILE=f"{tmp_path}/named")
        assert port["facts"]["traffic_class"] == f"16, from NCCL_IB_TC in {tmp_path}/named"
        assert port["facts"]["service_level"].endswith("by default")

    @pytest.mark.parametrize(
        ("value", "warns"), [("-1", False), ("", False), ("256", True), ('"106"', True)]
    )
    def test_an_nccl_variable_that_gives_no_value_stops_nothing(self, lab, value, warns):
        port = port_of(lab, one_roce(1), NCCL_IB_TC=value)
        assert port["usable"]
        assert port["facts"]["traffic_class"] == "the peer's or 0, by default"
        assert codes(port) == ({"nccl-setting-ignored"} if warns else set())
        assert all(f"NCCL_IB_TC is '{value}'" in seen["message"] for seen in port["findings"])

    @pytest.mark.parametrize(
        ("flag", "advice"),
        [
            ("--traffic-class=256", "from 0 to 255; give four times the DSCP"),
            ("--service-level=gold", "from 0 to 15"),
            ("--pkey=ffff", "as in 0x8001"),
            ("--pkey=0x8000", "names no partition"),
            ("--queue-pairs=0", "from 1 to 8"),
            ("--relaxed-ordering=auto", "neither on nor off"),
        ],
    )
    def test_a_bad_flag_is_an_error_that_names_the_fix(self, tmp_path, flag, advice):
        status, _, errors = run("rdmad", "--socket", tmp_path / "sock", flag)
        assert status == 2
        assert flag.split("=")[0] in errors
        assert advice in errors
