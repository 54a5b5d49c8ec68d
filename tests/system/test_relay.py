"""Many real daemons pull one version."""

import signal

from tests.system.helpers import eventually, fails, pulled, unless_sanitized

ROWS = 32_000
MODEL_BYTES = 2 * 2 * ROWS * 256  # Less a small vector.
SLOW = "--rate-limit=20MB/s"  # A pull then takes a second and a half.


def nodes(cluster, count, *flags):
    return [cluster.node(f"r{i}", "--transports=tcp", *flags) for i in range(count)]


def counter(daemon, name):
    return daemon.ctl("status")[name]


def pull_at_once(readers, version=1):
    for reader in readers:
        reader.do(f"stage {version} 60")
    for reader in readers:
        reader.do("install", "release")
        assert reader.holds(version)


@unless_sanitized("slows nine daemons so much that readers leave their relays")
def test_eight_receivers_cost_the_trainer_about_one_model(cluster, puppet):
    source = cluster.node("trainer", "--transports=tcp")
    receivers = nodes(cluster, 8)
    readers = [puppet(node, rows=ROWS) for node in receivers]
    trainer = puppet(source, rows=ROWS)
    for reader in readers:  # They all start at the commit.
        reader.do("stage 1 60")
    trainer.publish(1)
    for reader in readers:
        reader.do("install", "release")
        assert reader.holds(1)

    assert MODEL_BYTES <= source.bytes_sent() <= 1.5 * MODEL_BYTES
    eventually(lambda: len(source.ctl("ls")["versions"][0]["readers"]) == 8)
    (version,) = source.ctl("ls")["versions"]
    assert version["relays"] == [node.name for node in receivers]
    assert {(entry["node"], entry["client"]) for entry in version["readers"]} == {
        (node.name, f"pid {reader.process.pid}")
        for node, reader in zip(receivers, readers, strict=True)
    }


def test_readers_on_one_node_cost_one_fetch(pair, puppet):
    receiver, source = pair
    puppet(source, rows=ROWS).publish(1)
    pull_at_once([puppet(receiver, rows=ROWS) for _ in range(4)])
    assert MODEL_BYTES <= source.bytes_sent() <= 1.01 * MODEL_BYTES


def test_a_late_joiner_of_any_layout_needs_no_trainer(cluster, model, model_file, tmp_path):
    halves = nodes(cluster, 2)
    source = cluster.node("trainer", "--transports=tcp")
    source.ctl("push", "policy", model_file)
    for rank, node in enumerate(halves):
        node.ctl("pull", "policy", tmp_path / node.name, f"--shard={rank}/2")
    eventually(lambda: len(source.ctl("ls")["versions"][0]["relays"]) == 2)
    source.kill()
    assert pulled(cluster.node("late", "--transports=tcp")) == model


def test_a_late_joiner_is_told_what_nobody_has(cluster, model_file, tmp_path):
    (half,) = nodes(cluster, 1)
    source = cluster.node("trainer", "--transports=tcp")
    source.ctl("push", "policy", model_file)
    half.ctl("pull", "policy", tmp_path / "half", "--shard=0/2")
    source.kill()
    with fails("no other node has box", "node 'trainer'"):
        pulled(cluster.node("late", "--transports=tcp"))


def test_a_reader_keeps_what_it_has_when_its_relay_dies_or_stops(cluster, puppet):  # ALONE
    source = cluster.node("trainer", "--transports=tcp", SLOW)
    trainer = puppet(source, rows=ROWS)
    last = cluster.node("last", "--transports=tcp")
    reader = puppet(last, rows=ROWS)
    for version, (relay, blow) in enumerate(
        zip(nodes(cluster, 2), (signal.SIGKILL, signal.SIGSTOP), strict=True), start=1
    ):
        trainer.publish(version)
        puppet(relay, rows=ROWS).do(f"stage {version} 60")
        eventually(lambda node=relay: counter(node, "bytes_received") > 0)
        reader.do(f"stage {version} 60")
        eventually(lambda node=relay: counter(node, "bytes_sent") > 0)
        relay.process.send_signal(blow)
        reader.do("install", "release")
        relay.kill()
        assert reader.holds(version)
        assert counter(last, "bytes_received") <= 1.01 * version * MODEL_BYTES


def test_a_quota_fails_only_its_own_namespace(cluster, puppet):  # ALONE
    daemon = cluster.alone("solo", "--memory-quota=small=1MiB")
    with fails("quota", "'small'", "--memory-quota"):
        puppet(daemon, RDMAD_NAMESPACE="small").publish(1)
    puppet(daemon, RDMAD_NAMESPACE="large").publish(1)
    puppet(daemon, rows=100, RDMAD_NAMESPACE="small").publish(1)
    (quota,) = daemon.ctl("status")["quotas"]
    assert quota["scope"] == "small"
    assert 0 < quota["used_bytes"] <= quota["quota_bytes"] == 2**20
