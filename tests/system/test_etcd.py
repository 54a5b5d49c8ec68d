"""What only etcd can do, or do wrong. test_catalogs.py has the rest."""

import shutil
import signal
import time

import pytest

from tests.system.certificates import certs, issue
from tests.system.etcd import Etcd
from tests.system.helpers import eventually, fails, logs, pulled, run, waits_for
from tests.system.test_catalogs import join, peers, versions

ROOT_KEY = b"/rdmad/cluster=default/"


@pytest.fixture
def etcd():
    with Etcd() as started:
        yield started


def launch(cluster, name, url, *flags):
    return cluster.launch(name, "--listen=127.0.0.1:0", "--join", url, *flags)


def leases(etcd):
    return {lease["ID"] for lease in etcd.call("lease/leases").get("leases", [])}


def member_in_use(etcd):
    """By the only node."""
    name = "etcd_debugging_mvcc_watcher_total"
    return eventually(lambda: [i for i, m in enumerate(etcd.members) if m.metric(name)])[0]


@pytest.mark.parametrize(("blow", "cure"), [("kill", "restart"), ("stop", "resume")])
def test_a_node_moves_to_another_member_and_keeps_its_lease(cluster, puppet, blow, cure):
    with Etcd(3) as etcd:
        (node,) = join(cluster, etcd.url, "node")
        trainer, before = puppet(node), leases(etcd)
        for version, choose in enumerate([member_in_use, Etcd.leader], start=1):
            victim = choose(etcd)
            getattr(etcd, blow)(victim)
            trainer.publish(version)
            getattr(etcd, cure)(victim)
            etcd.wait_healthy()
            if version == 1:  # A leader that was stopped may revoke leases when it wakes.
                assert etcd.members[victim].address in node.log.read_text()
                assert leases(etcd) == before
        (reader,) = join(cluster, etcd.url, "reader")
        assert puppet(reader).pull() == "2"


def test_a_member_without_a_leader_is_named_and_passed_over(cluster, etcd):
    with Etcd(2) as split:
        cut_off = split.members[0].address
        (stuck,) = join(cluster, f"etcd://{cut_off}", "stuck")
        split.kill(1)
        waits_for(stuck, f"{cut_off}: etcdserver: no leader")

        # Each node starts at a random member.
        join(cluster, etcd.url + f",{cut_off}" * 7, "node")
        assert ROOT_KEY.decode() + "node/node" in etcd.list_keys()
        split.restart(1)
        stuck.wait_ready()


def test_clusters_and_prefixes_do_not_mix(cluster, etcd, model_file):
    nodes = [
        launch(cluster, f"n{i}", etcd.url + prefix, "--node-name=same", f"--cluster={name}")
        for i, (prefix, name) in enumerate([("", "a"), ("", "ab"), ("/rdmad/a/", "node")])
    ]
    for version, node in enumerate(nodes, start=1):
        node.wait_ready()
        node.ctl("push", "policy", model_file, "--version", version)
    assert [(versions(node), peers(node)) for node in nodes] == [([v], set()) for v in (1, 2, 3)]

    assert [node.stop() for node in nodes] == [0, 0, 0]
    roots = ["/rdmad/a/cluster=node/", "/rdmad/cluster=a/", "/rdmad/cluster=ab/"]
    assert etcd.list_keys() == [
        root + key for root in roots for key in ("head", "model/default/policy")
    ]
    assert leases(etcd) == set()


def test_strangers_keys_neither_delay_nor_confuse_a_node(cluster, etcd, model, model_file):  # ALONE
    for key in [b"head", b"node/x", b"model/default/policy", b"part/default/policy/1", b"\xff"]:
        etcd.call("kv/put", key=ROOT_KEY + key, value=b"\xff nonsense")
    for batch in range(6):  # The model's key is now beyond the first pages.
        puts = [{"request_put": {"key": ROOT_KEY + b"a/%d/%d" % (batch, i)}} for i in range(100)]
        etcd.call("kv/txn", success=puts)
    (trainer,) = join(cluster, etcd.url, "trainer")
    trainer.ctl("push", "policy", model_file)
    (reader,) = join(cluster, etcd.url, "reader")
    assert pulled(reader) == model

    def list_after_a_strangers_write():
        etcd.call("kv/put", key=b"/elsewhere")
        started = time.monotonic()
        assert versions(reader) == [1]
        return time.monotonic() - started

    # A read that waited for etcd's own revision would give up only after a second.
    assert min(list_after_a_strangers_write() for _ in range(3)) < 0.9


def test_a_node_rejoins_after_its_lease_or_its_keys_are_taken(cluster, etcd, model, model_file):
    (trainer,) = join(cluster, etcd.url, "trainer")
    trainer.ctl("push", "policy", model_file)
    (lease,) = leases(etcd)
    etcd.call("lease/revoke", ID=lease)
    logs(trainer, "this node's lease has ended")
    trainer.wait_ready()
    etcd.call("kv/deleterange", key=b"/rdmad/", range_end=b"/rdmad0")
    logs(trainer, "it has lost the catalog's keys")
    trainer.wait_ready()
    (reader,) = join(cluster, etcd.url, "reader")
    assert pulled(reader) == model


def test_a_watch_that_falls_behind_a_compaction_starts_afresh(cluster, etcd, model, model_file):
    slow, trainer = join(cluster, etcd.url, "slow", "trainer")
    slow.process.send_signal(signal.SIGSTOP)
    while not etcd.members[0].metric("etcd_debugging_mvcc_slow_watcher_total"):
        for _ in range(50):
            etcd.call("kv/put", key=ROOT_KEY + b"filler", value=bytes(30_000))
    trainer.ctl("push", "policy", model_file)
    etcd.call("kv/compaction", revision=etcd.call("kv/put", key=b"/x")["header"]["revision"])
    slow.process.send_signal(signal.SIGCONT)
    logs(slow, "it has compacted changes")
    assert pulled(slow, "--timeout=20") == model


def test_an_etcd_restored_from_a_backup_is_brought_up_to_date(cluster, etcd, puppet, tmp_path):
    (node,) = join(cluster, etcd.url, "node")
    trainer, data = puppet(node), etcd.members[0].data
    trainer.publish(1)
    etcd.stop()
    shutil.copytree(data, tmp_path / "backup", ignore=shutil.ignore_patterns("*.tmp"))
    etcd.resume()
    trainer.publish(2)
    trainer.publish(3)
    etcd.kill()
    shutil.rmtree(data)
    shutil.move(tmp_path / "backup", data)
    etcd.restart()
    (newcomer,) = join(cluster, etcd.url, "newcomer")
    assert puppet(newcomer).pull(3) == "3"


def test_a_record_that_is_too_large_fails_only_its_push(cluster, model_file):  # ALONE
    with Etcd(1, "--max-request-bytes=1000") as etcd:
        (node,) = join(cluster, etcd.url, "node")
        with fails("too large for etcd", "--keep", "--max-request-bytes"):
            node.ctl_ranks(80, "push", "wide", model_file, "--version=1")
        assert node.ctl("push", "narrow", model_file)["version"] == 1
        assert "cannot join" not in node.log.read_text()


def test_a_full_etcd_says_what_to_do(cluster, etcd, puppet):
    (node,) = join(cluster, etcd.url, "node")
    member = etcd.call("maintenance/status")["header"]["member_id"]
    etcd.call("maintenance/alarm", action="ACTIVATE", alarm="NOSPACE", memberID=member)
    trainer = puppet(node)
    trainer.send("push 1 60\ncommit")
    waits_for(node, "etcd is full; compact")
    etcd.call("maintenance/alarm", action="DEACTIVATE", alarm="NOSPACE", memberID=member)
    trainer.answer()
    trainer.answer()
    assert versions(node) == [1]


def test_tls_to_etcd_has_its_own_ca(cluster, tmp_path, model, model_file):
    server_ca, client_ca, daemons = (certs(tmp_path / name) for name in ("server", "client", "d"))
    server = issue(server_ca, tmp_path / "etcd", names="IP:127.0.0.1")
    anonymous, known = tmp_path / "anonymous", issue(client_ca, tmp_path / "known", "DNS:any")
    anonymous.mkdir()
    for folder in (anonymous, known):
        shutil.copy(server_ca / "ca.crt", folder)
    strict_flags = ["--client-cert-auth", f"--trusted-ca-file={client_ca / 'ca.crt'}"]
    with Etcd(tls=server) as lax, Etcd(1, *strict_flags, tls=server) as strict:
        by_name = lax.url.replace("127.0.0.1", "localhost")
        refused = [
            (launch(cluster, "a", lax.url), "give this node --etcd-tls-dir"),
            (launch(cluster, "b", lax.url, "--etcd-tls-dir", daemons), "a CA that ca.crt does not"),
            (launch(cluster, "c", by_name, "--etcd-tls-dir", anonymous), "for another name"),
            (launch(cluster, "d", strict.url, "--etcd-tls-dir", anonymous), "the CA of tls.crt"),
        ]
        for daemon, phrase in refused:
            waits_for(daemon, phrase)
        join(cluster, lax.url, "e", flags=["--etcd-tls-dir", anonymous])
        flags = ["--etcd-tls-dir", known, "--tls-dir", daemons]
        trainer, reader = join(cluster, strict.url, "trainer", "reader", flags=flags)
        trainer.ctl("push", "policy", model_file)
        assert pulled(reader) == model

        shutil.copytree(known, anonymous, dirs_exist_ok=True)
        refused[-1][0].wait_ready()


def test_a_wrong_address_is_explained(cluster, etcd):
    daemon = cluster.alone("daemon", "--listen=127.0.0.1:0")
    waits_for(launch(cluster, "node", f"etcd://{daemon.address}"), "it is not etcd")
    off_loopback = etcd.url.replace("127.0.0.1", "0.0.0.0")
    flags = ["--listen=127.0.0.1:0", "--join", off_loopback, "--socket=/proc/none/socket"]
    status, _, errors = run("rdmad", *flags)
    assert (status, "--etcd-tls-dir DIR, or --insecure" in errors) == (2, True)
