"""A node proves who answered, on the control port and on the data port."""

import grpc
import pytest

from tests.system.etcd import Etcd
from tests.system.helpers import eventually, fails, run
from tests.system.namespaces import Lan
from tests.system.test_catalogs import join
from tests.system.test_grpc import Service, open_channel


def test_a_call_for_another_node_or_life_is_refused(cluster):
    node = cluster.node("a")
    with open_channel(f"unix:{node.socket}") as schema, open_channel(node.address) as channel:
        peer = Service(channel, schema, "rdmad.wire.Peer")

        def call(**fields):
            fields |= {"protocol": 5, "cluster": "default", "from": {"node": "x"}, "dialled": "h:1"}
            return peer.send("Call", peer.message("rdmad.wire.Request", **fields))

        life = call(hello={}).ports.incarnation
        assert call(to={"node": "a", "incarnation": life}, hello={}).ports.node == "a"
        assert call(to={"node": "a"}, hello={}).ports.node == "a"
        for fields, text in [
            ({"to": {"node": "b"}, "hello": {}}, "the daemon at 'h:1' is node 'a', not node 'b'"),
            ({"to": {"node": "a", "incarnation": life ^ 1}, "ping": {}}, "another life of it"),
            ({"read": {}}, "does not say which node it is for"),
        ]:
            with pytest.raises(grpc.RpcError, match=text):
                call(**fields)


def test_a_node_is_not_its_own_peer(cluster):
    node = cluster.node("a")
    with fails(f"node 'a' reached itself at '{node.address}'"):
        node.ctl("doctor", "--peer", node.address)
    with fails("this node's own name"):
        node.ctl("bench", "--peer=a")


def test_a_test_transfer_fails_if_the_reader_answers_on_the_data_port(cluster):
    """The holder's control port is forwarded to the reader's host, and its data port is not."""
    with Lan(cluster) as lan:
        hosts = lan.host("reader", "10.0.0.1/24"), lan.host("holder", "10.0.0.2/24")
        flags = ["--listen=0.0.0.0:7450", "--data-port=7451", "--insecure", "--transports=tcp"]
        reader, holder = (host.launch(*flags) for host in hosts)
        hosts[0].forward(("10.0.0.1", 7000), ("10.0.0.2", 7450))
        reader.wait_ready()
        holder.wait_ready()
        assert reader.ctl("doctor", "--peer=10.0.0.2:7450")["route"]["transport"] == "tcp"
        code, text, _ = run("rdmactl", "doctor", "--peer=10.0.0.1:7000", "--socket", reader.socket)
    assert code == 1
    assert "node 'holder' at 10.0.0.1" in text
    assert "No transport reaches node 'holder': another daemon answered over TCP" in text
    assert "[wrong-node]" in text


def test_peers_does_not_vouch_for_a_killed_node_that_etcd_still_lists(cluster):
    with Etcd() as etcd:
        asker, killed = join(cluster, etcd.url, "asker", "killed")
        assert eventually(lambda: asker.ctl("peers")["peers"])[0]["transport"] == "tcp"
        killed.kill()
        (route,) = asker.ctl("peers")["peers"]
        assert (route["transport"], route["rails"]) == ("", [])
        assert route["reason"].startswith(f"Cannot reach it: no daemon answers at {killed.address}")
