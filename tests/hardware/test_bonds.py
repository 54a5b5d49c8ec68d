"""Bonds, whose RDMA port has the rate of one member and is often under other interfaces."""

import pytest

from tests.doubles.hosts import roce
from tests.hardware.lab import by_name, codes, finding, rails, twins

BOTH_UP = {"ens1": "up", "ens2": "up"}


def bond(node, **fields):
    defaults = {"interface": "bond0", "bond": BOTH_UP, "gbps": 200}
    return roce("mlx5_bond_0", f"10.0.0.{node}", **defaults | fields)


@pytest.mark.parametrize(
    ("fields", "gbps", "queue_pairs"),
    [
        ({}, 400, 4),
        ({"interface": "bond0.7", "lower": ["bond0"]}, 400, 4),
        ({"interface": "net1", "lower": ["bond0.7", "bond0"]}, 400, 4),
        ({"bond": {"ens1": "up", "ens2": "down"}}, 200, 4),
        ({"bond_mode": "active-backup 1"}, 200, 2),
    ],
    ids=["plain", "under_a_vlan", "under_a_macvlan", "degraded", "active_backup"],
)
def test_it_is_found_and_rated_by_the_members_that_carry_traffic(lab, fields, gbps, queue_pairs):
    port = by_name(lab.doctor(lab.host([bond(1, **fields)]))[1])["mlx5_bond_0:1"]
    (code,) = codes(port)
    assert finding(port, code)["message"].startswith("bond0 is a bond: ens1 is up")
    assert port["detail"].endswith(f", {gbps} Gb/s")
    assert port["facts"]["queue_pairs"] == f"{queue_pairs}, by default"


def test_it_keeps_weights_off_a_front_end_port_of_half_a_members_speed(lab):
    pair = lab.pair(lambda node: [bond(node), roce("mlx5_2", f"192.168.0.{node}", gbps=100)])
    sync = lab.sync(*pair)
    assert (rails(sync.route), codes(sync.route)) == (twins("mlx5_bond_0"), {"slow-port"})
