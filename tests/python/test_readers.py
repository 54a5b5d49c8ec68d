"""What an RL loop needs to know: who serves which version, and how to keep one."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import rdmad
from tests.python.helpers import commit, raises
from tests.system.helpers import eventually
from tools.cluster import start


def weights(value):
    return {"w": np.full(4, float(value))}


def kept(client):
    return [entry.version for entry in client.versions("m")]


def table(daemon, *arguments):
    with start("rdmactl", *arguments, "--socket", daemon.socket) as process:
        return [line.split() for line in process.communicate()[0].splitlines()]


def test_readers_says_what_each_serves_as_soon_as_it_is_installed(clients):
    reader, trainer = clients
    assert trainer.readers("m") == []
    into = weights(0)
    updates = reader.subscribe("m", into, group="g")
    [listed] = eventually(lambda: trainer.readers("m"))
    assert (listed.node, listed.group, listed.rank, listed.version) == ("reader", "g", 0, None)

    commit(trainer, weights(1), version=1, run="a")
    with updates.wait() as staged:
        assert trainer.readers("m")[0].version is None
        staged.install()
        trainer.wait_installed("m", 1, groups="g", timeout=30)  # The stage is still open.
    assert [(r.run, r.version) for r in trainer.readers("m")] == [("a", 1)]
    reader.close()
    eventually(lambda: trainer.readers("m") == [])


def test_wait_installed_needs_every_rank_and_names_who_is_late(clients):  # CURRENT
    reader, trainer = clients
    into = [weights(0) for _ in range(3)]
    ranks = [reader.subscribe("m", into[r], group="pair", rank=r, size=2) for r in range(2)]
    single = trainer.subscribe("m", into[2], group="single")
    commit(trainer, weights(1), version=1)
    for updates in (*ranks, single):
        updates.wait().install()
    trainer.wait_installed("m", 1)

    commit(trainer, weights(2), version=2)
    ranks[0].wait().install()
    single.wait().install()
    trainer.wait_installed("m", 2, count=1)
    trainer.wait_installed("m", 1, groups=["pair", "single"])  # A later one will do.
    for options in ({}, {"count": 2}, {"groups": ["pair"]}):
        with raises(rdmad.DeadlineExceededError, "group 'pair'", "rank 1", "serves version 1"):
            trainer.wait_installed("m", 2, timeout=0.2, **options)
    with raises(rdmad.DeadlineExceededError, "group 'typo' has no reader"):
        trainer.wait_installed("m", 2, groups=["single", "typo"], timeout=0.2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(asyncio.run, trainer.wait_installed_async("m", 2, count=2))
        ranks[1].wait().install()
        waiting.result()
    assert [tensors["w"][0] for tensors in into] == [2, 2, 2]


def test_wait_installed_does_not_count_an_earlier_runs_number(clients):  # CURRENT
    reader, trainer = clients
    commit(trainer, weights(9), version=9, run="old")
    reader.pull("m")
    commit(trainer, weights(1), version=1, run="new")
    with raises(rdmad.DeadlineExceededError, "serves version 9 of run 'old'"):
        trainer.wait_installed("m", 1, timeout=0.2)
    with raises(rdmad.NotFoundError, "fenced"):
        trainer.wait_installed("m", 9, run="old")


def train_and_serve(daemon, program, steps):
    trainer, server = program(daemon), program(daemon)
    for step in steps:
        trainer(f"push({100 + step}, {step})")
        server(f"pull({step})")
    return trainer, server


@pytest.mark.parametrize(("ending", "step"), [("kill", 2), ("kill", 3), ("end", 1)])
def test_a_driver_waits_for_its_own_trainer(daemon, client, program, ending, step):  # CURRENT
    old, server = train_and_serve(daemon, program, (1, 2, 3))
    getattr(old, ending)()

    def time_out():
        try:
            return client.wait_installed("m", step, timeout=0.3)
        except rdmad.DeadlineExceededError as error:
            return str(error)

    message = eventually(time_out, 5)  # The daemon needs a moment to see a kill.
    assert "next run" in message
    assert "run=''" in message
    client.wait_installed("m", step, run="")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.wait_installed, "m", step, timeout=30)
        program(daemon)(f"push(200, {step})")
        assert not waiting.done()
        assert server(f"pull({step})") == [200, 200]
        waiting.result()


def test_a_driver_may_ask_after_its_trainers_last_push(daemon, client, program):
    trainer, server = train_and_serve(daemon, program, (1, 2))
    trainer.end()
    client.wait_installed("m", 2, timeout=5)
    assert server("forward()") == [102, 102]


def test_a_fenced_trainer_is_not_told_that_its_version_is_served(daemon, program):  # CURRENT
    trainer, server = train_and_serve(daemon, program, (1, 2))
    program(daemon, RDMAD_RUN="other")("push(950, 50)")
    assert server("pull()") == [950, 950]
    with raises(rdmad.NotFoundError, "fenced"):
        trainer("client.wait_installed('m', 2)")


def test_a_server_that_moves_between_groups_is_one_replica(clients):
    reader, trainer = clients
    commit(trainer, weights(0), version=0)
    kept_open = reader.stage("m", weights(0))
    kept_open.install()
    for step in (1, 2, 3):
        commit(trainer, weights(step), version=step)
        with reader.subscribe("m", weights(0), group=f"round-{step}") as updates:
            updates.wait().install()
        trainer.wait_installed("m", step, timeout=30)
    assert [(r.group, r.version) for r in trainer.readers("m")] == [("round-3", 3)]


def test_a_reader_is_late_from_its_first_stage(clients):  # CURRENT
    reader, trainer = clients
    commit(trainer, weights(1), version=1)
    trainer.pull("m", weights(0))
    with reader.stage("m", weights(0)):
        eventually(lambda: len(trainer.readers("m")) == 2)
        with raises(rdmad.DeadlineExceededError, "'reader' has installed nothing"):
            trainer.wait_installed("m", 1, timeout=0.2)
    trainer.wait_installed("m", 1, timeout=30)


def test_a_subscriber_that_serves_removed_weights_is_late(daemon, client, program):  # CURRENT
    commit(client, {"w": np.ones((2, 4))}, version=4)
    prompt, slow = program(daemon), program(daemon)
    for server in (prompt, slow):
        server("updates := client.subscribe('m', {'w': w})")
        server("install(updates.wait())")
    client.remove("m")
    commit(client, {"w": np.full((2, 4), 2.0)}, version=1)
    assert prompt("install(updates.wait())") == [2, 2]
    with raises(rdmad.DeadlineExceededError, "1 of 2", f"pid {slow.process.pid}"):
        client.wait_installed("m", 1, timeout=0.2)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"groups": []}, "no group"),
        ({"groups": [3]}, "str"),
        ({"groups": ["a/b"]}, "slash"),
        ({"count": 0}, "count"),
        ({"groups": ["a"], "count": 2}, "only 1"),
    ],
)
def test_a_wait_that_cannot_be_meant_is_refused(client, options, phrase):
    with raises(rdmad.InvalidArgumentError, phrase):
        client.wait_installed("m", 1, **options)


def test_a_pinned_version_is_kept_for_everyone_until_the_block_ends(clients):
    reader, trainer = clients
    commit(trainer, weights(1), version=1)
    with reader.pin("m", 1) as pin:
        for step in (2, 3, 4):
            commit(trainer, weights(step), version=step)
        assert (pin.version, pin.run, kept(trainer)) == (1, "", [1, 3, 4])
        assert [entry.pinned for entry in trainer.versions("m")] == [True, False, False]
        assert trainer.pull("m", version=1, framework="numpy")["w"][0] == 1
        assert trainer.pull("m").report.version == 4
    eventually(lambda: kept(trainer) == [3, 4])
    with raises(rdmad.NotFoundError, "retired"):
        reader.pin("m", 1)


def test_a_pin_keeps_its_job_from_being_over(daemon, client, program):
    trainer, server = train_and_serve(daemon, program, (1, 2))
    with client.pin("m", 2) as pin:
        trainer.end()
        server.end()
        evaluator = program(daemon)
        assert (evaluator("pull(2, timeout=5)"), evaluator.warnings) == ([102, 102], [])
        program(daemon)("push(202, 2)")
        assert evaluator(f"pull(2, run={pin.run!r})") == [102, 102]


def test_rm_takes_the_current_runs_number_before_a_pinned_namesake(daemon, client):
    commit(client, weights(1), version=2, run="old")
    with client.pin("m", 2):
        commit(client, weights(2), version=2, run="new")
        assert daemon.ctl("rm", "m", "--version", 2)["removed"] == [2]
        assert [entry.run for entry in client.versions("m")] == ["old"]


@pytest.mark.parametrize("ending", ["close", "death"])
def test_a_pin_ends_with_its_client(daemon, client, program, ending):  # BOUNDED
    commit(client, weights(1), version=1, keep=1)
    holder = program(daemon)
    holder("client.pin('m').version")  # Nothing refers to the pin.
    commit(client, weights(2), version=2, keep=1)
    assert kept(client) == [1, 2]
    holder("client.close()") if ending == "close" else holder.kill()
    eventually(lambda: kept(client) == [2])


def test_a_pin_is_not_evicted_and_the_error_says_so(cluster):
    daemon = cluster.alone("solo", "--host-memory=2560KiB")
    large = {"w": np.ones(1 << 20, "u1")}
    with rdmad.connect(daemon.socket) as client:
        commit(client, large, version=1)
        with client.pin("m", 1):
            commit(client, large, version=2)
            with raises(rdmad.ResourceExhaustedError, "version 1", "is pinned"):
                commit(client, large, version=3, timeout=0.3)
        assert commit(client, large, version=3) == 3


def test_ls_shows_a_replica_that_is_stuck_on_a_retired_version(pair, clients):  # CURRENT
    reader, trainer = clients
    commit(trainer, weights(1), version=1)
    reader.subscribe("m", weights(0), group="stuck").wait().install()
    for step in (2, 3, 4):
        commit(trainer, weights(step), version=step)
    listed = pair[1].ctl("ls")
    [retired] = listed["retired"]
    assert (retired["version"], [r["group"] for r in retired["readers"]]) == (1, ["stuck"])
    older, newer = [entry["age_seconds"] for entry in listed["versions"]]
    assert retired["readers"][0]["age_seconds"] > older > newer > 0
    heading, row, *_ = table(pair[1], "ls")
    assert "AGE" in heading
    assert (row[:2], row[-6], row[-3:]) == (["m", "1"], "retired", ["1", "in", "stuck"])


def test_ls_all_lists_every_namespace(daemon):
    for name in ("a", "b"):
        with rdmad.connect(daemon.socket, namespace=name) as client:
            commit(client, weights(1))
            client.push(f"only-{name}", weights(1))
    assert daemon.ctl("ls")["versions"] == []
    everywhere = [(v["namespace"], v["model"]) for v in daemon.ctl("ls", "--all")["versions"]]
    assert everywhere == [("a", "m"), ("a", "only-a"), ("b", "m"), ("b", "only-b")]
    assert [row[:2] for row in table(daemon, "ls", "--all", "m")[1:]] == [["a", "m"], ["b", "m"]]


def test_describe_lists_a_versions_tensors_as_text(daemon, client):
    tied = np.ones((2, 3), "f2")
    commit(client, {"embed": tied, "head": tied, "\x1b[2J": np.ones(1)}, metadata={"k": "v"})
    described = daemon.ctl("describe", "m")
    assert described["tensors"][0] == {
        "name": "embed",
        "dtype": "F16",
        "shape": [2, 3],
        "bytes": 12,
    }
    assert (described["aliases"], described["metadata"]) == ({"head": "embed"}, {"k": "v"})
    lines = table(daemon, "describe", "m", "--version", 1)
    assert lines[1][:2] == ["embed", "F16"]
    assert "\x1b" not in "".join(word for line in lines for word in line)
