"""CURRENT: each outcome that docs/runs.md lists, with real processes and no variable set."""

import getpass
import os
import signal
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest

import rdmad
from tests.python.helpers import raises, start_script
from tests.system.helpers import eventually
from tools.cluster import CommandError, clean_environment


def train(trainer, base, steps):
    for step in steps:
        trainer(f"push({base + step}, {step})")


def listed(daemon):
    return [(entry["run"], entry["version"]) for entry in daemon.ctl("ls")["versions"]]


def await_over(daemon):
    eventually(lambda: daemon.ctl("ls", "--all")["versions"][-1]["over"])


@pytest.fixture
def ended_job(pair, program):
    """Two steps, with the values 101 and 102, which a server read. Both have exited."""
    trainer, server = program(pair[1]), program(pair[0])
    train(trainer, 100, (1, 2))
    assert server("pull(2)") == [102, 102]
    trainer.end()
    server.end()
    return pair


# ---- A new trainer


@pytest.mark.parametrize("ending", ["end", "kill"])
def test_a_number_that_is_not_higher_starts_a_run_once_the_trainer_has_gone(pair, program, ending):
    first = program(pair[1])
    train(first, 100, (6, 7))
    getattr(first, ending)()
    assert program(pair[0])("push(207, 7).run") == "@2"
    assert program(pair[0])("pull(7)") == [207, 207]
    assert listed(pair[1]) == [("@2", 7)]


def test_a_higher_number_goes_on_with_the_run_but_does_not_revive_the_last_job(ended_job, program):
    assert program(ended_job[1])("push(203, 3).run") == ""
    server = program(ended_job[0])
    assert server("pull()") == [203, 203]
    with raises(rdmad.DeadlineExceededError, "next run"):
        server("pull(2, timeout=0.3)")


def test_only_rm_or_a_label_deletes_an_earlier_runs_persisted_versions(cluster, program, tmp_path):
    daemon = cluster.alone("solo", "--store", tmp_path, "--persist")

    def stored():
        return sorted(int(p.name.split("-")[1]) for p in tmp_path.glob("*/*/m/version-*"))

    def run_job(base, steps, **variables):
        trainer = program(daemon, **variables)
        train(trainer, base, steps)
        trainer.end()

    run_job(100, (7, 8, 9))
    folder = daemon.ctl("ls")["versions"][-1]["folder"]
    run_job(200, (1, 2, 3))
    daemon.restart()
    assert listed(daemon) == [("@2", 2), ("@2", 3)]
    run_job(300, (1,))
    assert (stored(), listed(daemon)) == ([1, 2, 3, 8, 9], [("@3", 1)])
    daemon.ctl("push", "m", folder, "--version", 2)
    assert program(daemon)("pull()") == [109, 109]

    run_job(400, (5,), RDMAD_RUN="mine")
    assert stored() == [5]
    run_job(500, (4,))
    assert stored() == [4, 5]
    daemon.ctl("rm", "m")
    assert stored() == []


# ---- Rivals


def test_a_live_loop_refuses_other_jobs_and_says_who_it_is(pair, program, model_file):
    trainer, rival = program(pair[1]), program(pair[0])
    train(trainer, 100, (1, 2))
    owner = f"pid {trainer.process.pid}", "'trainer'", getpass.getuser(), "RDMAD_NAMESPACE"
    for version in (1, 3):
        with raises(rdmad.FailedPreconditionError, *owner):
            rival(f"push(200, {version})")
    with pytest.raises(CommandError, match=f"{owner[0]}.*--force"):
        pair[0].ctl("push", "m", model_file)
    program(pair[0], RDMAD_NAMESPACE="other")("push(300, 1)")

    train(trainer, 100, (3,))
    assert program(pair[0])("pull()") == [103, 103]


@pytest.mark.parametrize("how", ["label", "force"])
def test_a_new_label_or_force_fences_a_live_loop_for_good(pair, program, model_file, how):
    trainer = program(pair[1])
    train(trainer, 100, (1, 2))
    flags = ["--run", "mine"] if how == "label" else ["--force"]
    run = pair[0].ctl("push", "m", model_file, *flags)["run"]
    for version in (3, 4):
        with raises(rdmad.FailedPreconditionError, "fenced", run):
            trainer(f"push(100, {version})")
    assert listed(pair[0]) == [(run, 1)]


def test_a_fenced_trainer_cannot_take_the_model_back_by_connecting_again(daemon, program):
    old, new = program(daemon), program(daemon, RDMAD_RUN="new")
    train(old, 100, (1, 2))
    train(new, 200, (1,))
    old("client := rdmad.connect()")
    with raises(rdmad.FailedPreconditionError, f"pid {new.process.pid}"):
        old("push(103, 3)")
    train(new, 200, (2,))


def test_a_publication_that_is_still_connected_gives_way_to_a_higher_number(daemon, program):
    publisher, trainer = program(daemon), program(daemon)
    publisher("push(100, 1)")
    with raises(rdmad.FailedPreconditionError, "still connected", f"pid {publisher.process.pid}"):
        trainer("push(201, 1)")
    train(trainer, 200, (2, 3))
    with raises(rdmad.FailedPreconditionError, f"pid {trainer.process.pid}"):
        publisher("push(104, 4)")


def test_publications_may_take_turns_and_outlive_their_readers(daemon, program):
    writers, reader = [program(daemon), program(daemon)], program(daemon)
    for version in range(1, 6):
        writers[version % 2](f"push({version}, publication=True)")
    assert reader("pull()") == [5, 5]
    for each in (*writers, reader):
        each.kill()
    assert program(daemon)("pull()") == [5, 5]


# ---- Ranks


def test_a_rank_left_from_a_dead_life_never_joins_the_next(pair, program):
    old, new = [[program(daemon) for daemon in pair] for _ in range(2)]
    old[0]("push(101, 1, 0, 2, wait=False)")
    old[1]("push(101, 1, 1, 2)")
    old[1].kill()
    old[0]("stray := push(102, 2, 0, 2, wait=False)")
    new[1]("push(202, 2, 1, 2, wait=False)")
    with raises(rdmad.FailedPreconditionError, "fenced"):
        old[0]("stray.wait_committed()")
    assert listed(pair[0]) == [("", 1)]
    new[0]("push(202, 2, 0, 2)")
    assert program(pair[0])("pull(2)") == [202, 202]


def lose_rank_1_at_step_3(daemon, program, **variables):
    """Returns rank 0, which has yet to push that step."""
    ranks = [program(daemon, **variables) for _ in range(2)]
    for step in (1, 2):
        ranks[0](f"push({100 + step}, {step}, 0, 2, wait=False)")
        ranks[1](f"push({100 + step}, {step}, 1, 2)")
    ranks[1]("push(103, 3, 1, 2, wait=False)")
    ranks[1].kill()
    return ranks[0]


def test_a_job_that_resumes_at_the_aborted_number_is_not_mixed_with_a_straggler(daemon, program):
    straggler = lose_rank_1_at_step_3(daemon, program)
    new = [program(daemon) for _ in range(2)]
    new[1]("push(203, 3, 1, 2, wait=False)")
    with raises(rdmad.FailedPreconditionError, "fenced", "RDMAD_RUN"):
        straggler("push(103, 3, 0, 2)")
    new[0]("push(203, 3, 0, 2)")
    assert program(daemon)("pull(3)") == [203, 203]


def test_under_a_label_a_replaced_rank_may_try_the_aborted_number_again(daemon, program):
    survivor = lose_rank_1_at_step_3(daemon, program, RDMAD_RUN="mine")
    with raises(rdmad.AbortedError, "rank 1"):
        survivor("push(103, 3, 0, 2)")
    program(daemon, RDMAD_RUN="mine")("push(103, 3, 1, 2, wait=False)")
    survivor("push(103, 3, 0, 2)")
    assert program(daemon)("pull(3)") == [103, 103]


def test_a_rank_that_keeps_trying_does_not_join_the_next_life(daemon, program):
    old, new = [[program(daemon) for _ in range(2)] for _ in range(2)]
    old[0]("push(101, 1, 0, 2, wait=False)")
    old[1]("push(101, 1, 1, 2)")
    old[1].kill()
    with raises(rdmad.DeadlineExceededError, "rank 1"):
        old[0]("push(102, 2, 0, 2, timeout=0.2)")
    new[1]("push(202, 2, 1, 2, wait=False)")
    with raises(rdmad.FailedPreconditionError, "fenced"):
        old[0]("push(102, 2, 0, 2)")
    new[0]("push(202, 2, 0, 2)")
    assert program(daemon)("pull(2)") == [202, 202]


RANK_OF_A_LAUNCH = """
    import os, sys, numpy as np, rdmad
    value, mine, distributed = map(int, sys.argv[1:])
    if distributed:
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for name in [name for name in os.environ if name.startswith("TORCHELASTIC")]:
            del os.environ[name]
    rank = int(os.environ["RANK"])
    if rank == mine or mine == 2:
        shard = rdmad.Shard(np.full((1, 4), float(value)), (2, 4), (rank, 0))
        with rdmad.connect() as client:
            pushed = client.push("m", {"w": shard}, version=1, rank=rank, world_size=2)
            print("pushed", flush=True)
            pushed.wait_committed()
    if distributed:
        dist.barrier()
        dist.destroy_process_group()
"""


@pytest.mark.timeout(300)
@pytest.mark.parametrize("distributed", [0, 1], ids=["torchrun", "torch.distributed"])
def test_ranks_of_two_launches_never_form_one_version(daemon, program, tmp_path, distributed):
    script = tmp_path / "rank.py"
    script.write_text(textwrap.dedent(RANK_OF_A_LAUNCH))

    def launch(value, pushing):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return subprocess.Popen(
            [
                *torchrun,
                *where,
                f"--rdzv-id={value}",
                script,
                *map(str, (value, pushing, distributed)),
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            env=clean_environment(RDMAD_SOCKET=str(daemon.socket), GLOO_SOCKET_IFNAME="lo"),
        )

    # One job's rank 0 and the other's rank 1 would cover the tensor between them.
    with launch(100, 0) as first, launch(200, 1) as second:
        try:
            assert [job.stdout.readline() for job in (first, second)] == ["pushed\n"] * 2
            with launch(300, 2) as whole:
                assert whole.wait() == 0
        finally:
            for job in (first, second):
                job.send_signal(signal.SIGTERM)
    assert program(daemon)("pull(1)") == [300, 300]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_ranks_of_two_users_never_form_one_version(daemon, program):
    ours, theirs = program(daemon), program(daemon)
    daemon.socket.parent.chmod(0o755)
    for path in (daemon.socket, Path(f"{daemon.socket}.fd")):
        path.chmod(0o666)
    theirs("__import__('os').seteuid(65534)")
    theirs("client := rdmad.connect()")
    theirs("push(200, 1, 1, 2, wait=False)")
    with raises(rdmad.DeadlineExceededError, "another job"):
        ours("push(100, 1, 0, 2, timeout=0.5)")


# ---- Readers, once a loop is over


@pytest.mark.parametrize(
    "call",
    [
        "pull()",
        "pull(1)",
        "install(client.stage('m', {'w': w}, version=1))",
        "install(client.subscribe('m', {'w': w}).wait())",
        "pull(run=client.describe('m').run)",
    ],
)
def test_a_newcomer_is_warned_at_once_and_gets_the_next_run(ended_job, program, call):
    server = program(ended_job[0])
    server.send(call)
    warning = server.next_warning()
    assert "next run" in warning
    assert "run=''" in warning
    program(ended_job[1])("push(201, 1)")
    assert server.result() == [201, 201]
    assert server.warnings == []


def test_the_timeout_says_how_to_ask_for_the_old_run(ended_job, program):
    server = program(ended_job[0])
    with raises(rdmad.DeadlineExceededError, "next run", "run=''"):
        server("pull(timeout=0.3)")
    with raises(rdmad.DeadlineExceededError, "next run", "run=''"):
        server("client.subscribe('m', {'w': w}).wait(0.3)")
    assert server("pull(run='')") == [102, 102]
    assert ended_job[0].ctl("ls")["versions"][-1]["over"]


def test_stage_and_subscribe_warn_without_being_waited_for(ended_job):
    with rdmad.connect(ended_job[0].socket) as client:
        for start in (client.stage, client.subscribe):
            with pytest.warns(rdmad.NextRunWarning, match="next run") as warned:
                start("m").close()
            assert [warning.filename for warning in warned] == [__file__]
        with warnings.catch_warnings(), pytest.raises(rdmad.NextRunWarning):  # noqa: PT012
            warnings.simplefilter("error")
            client.pull("m")


@pytest.mark.parametrize(
    "death",
    [
        "os.kill(os.getpid(), 9)",
        "raise RuntimeError('out of memory')",
        "with client: raise RuntimeError('out of memory')",
        "with client: raise SystemExit(1)",
        "try: 1 / 0\n        finally: client.close()",
    ],
)
def test_a_trainer_that_dies_after_one_push_is_over(daemon, program, death):
    source = f"""
        import os, numpy as np, rdmad
        client = rdmad.connect()
        client.push("m", {{"w": np.ones((2, 4))}}, version=0).wait_committed()
        {death}
    """
    with start_script(source, daemon) as trainer:
        assert trainer.wait() != 0
    with raises(rdmad.DeadlineExceededError, "next run"):
        program(daemon)("pull(0, timeout=0.3)")


@pytest.mark.parametrize("asked", [4, 6], ids=["retired", "lower than installed"])
def test_a_server_that_stays_up_waits_for_its_trainer_to_resume(pair, program, asked):
    trainer, server = program(pair[1]), program(pair[0])
    train(trainer, 100, (5, 6, 7))
    assert server("pull(7)") == [107, 107]
    assert server("pull(6)") == [106, 106]  # While the trainer lives, going back is meant.
    with raises(rdmad.NotFoundError, "retired"):
        server("pull(4)")
    assert server("pull(7)") == [107, 107]
    trainer.kill()
    resumed = program(pair[1])
    resumed("0")

    server.send(f"pull({asked})")
    assert "its trainer has gone" in server.next_warning()
    train(resumed, 200, (asked,))
    assert server.result() == [200 + asked] * 2


def test_numbers_from_before_a_removal_do_not_hold_a_server_back(daemon, program):
    first, second, server = (program(daemon) for _ in range(3))
    train(first, 100, (8, 9))
    server("pull(9)")
    first.end()
    daemon.ctl("rm", "m")
    train(second, 200, (1, 2))
    second.end()
    assert (server("pull(2, timeout=5)"), server.warnings) == ([202, 202], [])


def test_a_number_below_a_single_push_waits_unless_rdmactl_made_that(daemon, program, model_file):
    earlier, server = program(daemon), program(daemon)
    earlier("push(105, 5)")
    earlier.end()
    server.send("pull(0)")
    assert "retired" in server.next_warning()
    program(daemon)("push(200, 0)")
    assert server.result() == [200, 200]

    daemon.ctl("push", "m", model_file, "--version", 5)
    with raises(rdmad.NotFoundError, "retired"):
        server("pull(4)")


# ---- Readers who are served


def test_a_replica_joins_while_another_reader_lives(pair, program):
    trainer, first = program(pair[1]), program(pair[0])
    train(trainer, 100, (1, 2))
    first("pull()")
    trainer.kill()
    late = program(pair[1])
    assert (late("pull()"), late.warnings) == ([102, 102], [])


def test_a_process_that_took_part_is_served_after_it_reconnects(daemon, program):
    trainer, server = program(daemon), program(daemon)
    train(trainer, 100, (1, 2))
    server("pull(1)")
    server("client.close()")
    trainer.end()
    await_over(daemon)
    server("client := rdmad.connect()")
    assert server("pull(2)") == [102, 102]


@pytest.mark.parametrize("steps", [(1,), (1, 2)], ids=["a publication", "a loop with no reader"])
def test_what_was_pushed_for_later_is_served(daemon, program, steps):
    trainer = program(daemon)
    train(trainer, 100, steps)
    trainer.end()
    for _ in range(3 - len(steps)):
        server = program(daemon)
        assert server("pull(1)") == [101, 101]
        server.end()


def test_a_persisted_version_outlives_its_job(cluster, program, tmp_path):
    daemon = cluster.alone("solo", "--store", tmp_path, "--persist")
    trainer = program(daemon)
    train(trainer, 100, (1, 2))
    trainer.kill()
    for _ in range(2):
        server = program(daemon)
        assert server("pull()") == [102, 102]
        server.end()
        daemon.restart()


def test_tools_read_a_job_that_is_over_and_leave_it_so(ended_job, tmp_path):
    daemon = ended_job[0]
    assert daemon.ctl("pull", "m", tmp_path / "out")["version"] == 2
    assert daemon.ctl("describe", "m")["tensors"][0]["name"] == "w"
    with rdmad.connect(daemon.socket) as client:
        assert client.verify("m", {"w": np.full((2, 4), 102.0)}) == []
        assert client.export_dcp("m", tmp_path / "dcp").version == 2
        assert daemon.ctl("ls")["versions"][-1]["over"]


# ---- Readers of one run


@pytest.mark.parametrize("given", ["run=", "RDMAD_RUN"])
def test_a_reader_of_one_run_gets_no_other(daemon, program, given):
    program(daemon)("push(100, 1)")
    server = program(daemon, **({"RDMAD_RUN": "a"} if given == "RDMAD_RUN" else {}))
    run = "run='a'" if given == "run=" else ""
    server(f"updates := client.subscribe('m', {{'w': w}}, {run})")
    with raises(rdmad.DeadlineExceededError, "run 'a' has not started"):
        server(f"pull(1, timeout=0.2, {run})")
    with raises(rdmad.DeadlineExceededError, "run 'a' has not started"):
        server("updates.wait(0.2)")

    trainer = program(daemon, RDMAD_RUN="a")
    trainer("push(201, 1)")
    assert server("install(updates.wait())") == [201, 201]
    trainer("push(202, 2)")
    program(daemon, RDMAD_RUN="b")("push(303, 3)")
    for call in ("updates.poll()", "updates.wait()", f"pull({run})", f"pull(3, {run})"):
        with raises(rdmad.NotFoundError, "run 'a' is fenced", "run 'b'"):
            server(call)
    assert server("forward()") == [201, 201]


# ---- Holders and memory


def test_newest_passes_over_a_version_that_was_lost_with_its_holder(pair, program, tmp_path):
    reader, holder = pair
    for daemon, step in ((reader, 1), (holder, 2)):
        publisher = program(daemon)
        train(publisher, 100, (step,))
        publisher.end()
    holder.kill()
    server = program(reader)
    assert server("client.pull('m', {'w': w}).passed_over") == [2]
    assert server("forward()") == [101, 101]
    assert server("client.subscribe('m', {'w': w}).wait().install().passed_over") == [2]
    pulled = reader.ctl("pull", "m", tmp_path)
    assert (pulled["version"], pulled["passed_over"]) == (1, [2])
    assert "passing over version 2 for version 1" in reader.log.read_text()
    with raises(rdmad.UnavailableError, "'trainer'"):
        server("pull(2)")


def test_a_subscription_does_not_go_back_when_its_daemon_restarts(pair, program):
    for daemon, step in zip(pair, (1, 2), strict=True):
        program(daemon)(f"push({100 + step}, {step}, publication=True)")
    server = program(pair[1])
    server("updates := client.subscribe('m', {'w': w})")
    assert server("install(updates.wait())") == [102, 102]
    pair[1].restart()
    with raises(rdmad.UnavailableError, "version 2", "has died, restarted or left"):
        server("updates.wait()")
    program(pair[0])("push(103, 3, publication=True)")
    assert server("install(updates.wait())") == [103, 103]


def test_loops_that_are_over_give_up_their_memory_first(cluster, program):
    daemon = cluster.alone("solo", "--host-memory=4608KiB")
    push = "client.push({!r}, {{'w': np.ones({} << 20, 'u1')}}, timeout=1).wait_committed()"
    live, dead = program(daemon, RDMAD_NAMESPACE="live"), program(daemon, RDMAD_NAMESPACE="old")
    for trainer in (live, live, dead, dead):
        trainer(push.format("m", 1))
    newcomer = program(daemon)
    with raises(rdmad.ResourceExhaustedError, "namespace 'old' is the newest", "namespace 'live'"):
        newcomer(push.format("big", 3))

    dead.kill()
    await_over(daemon)
    newcomer(push.format("big", 2))
    kept = [(v["namespace"], v["version"]) for v in daemon.ctl("ls", "--all")["versions"]]
    assert kept == [("default", 1), ("live", 1), ("live", 2)]


# ---- Failures


def test_one_failed_version_fails_only_itself(daemon, program):
    ranks = [program(daemon), program(daemon)]
    ranks[0]("client.push('m', {'w': np.ones((2, 4))}, version=1, world_size=2)")  # It overlaps.
    with raises(rdmad.InvalidArgumentError, "overlap"):
        ranks[1]("push(1, 1, 1, 2)")
    with raises(rdmad.InvalidArgumentError, "version 2 is pushed", "version 1"):
        ranks[0]("push(2, 2, 0, 2, wait=False)")
    server = program(daemon)
    for step in (2, 3, 4):
        if step > 2:
            ranks[0](f"push({step}, {step}, 0, 2, wait=False)")
        ranks[1](f"push({step}, {step}, 1, 2, wait=False)")
        assert server(f"pull({step})") == [step, step]


# ---- Trainers that connect for each step


def connect_and_train(trainer, base, steps):
    for step in steps:
        trainer("client := rdmad.connect()")
        run = trainer(f"push({base + step}, {step}).run")
        trainer("client.close()")
    return run


def test_a_trainer_that_connects_for_each_step_lives_until_it_exits(pair, program):
    trainer = program(pair[1])
    for step in (1, 2, 3):
        connect_and_train(trainer, 100, (step,))
        evaluator = program(pair[0])
        assert evaluator(f"pull({step})") == [100 + step] * 2
        evaluator.end()
    with raises(rdmad.FailedPreconditionError, f"pid {trainer.process.pid}"):
        program(pair[0])("push(204, 4)")
    trainer.end()
    await_over(pair[0])
    assert program(pair[0])("push(201, 1).run") == "@2"


@pytest.mark.parametrize("ending", ["exit", "kill", "exception"])
def test_it_has_died_if_it_is_killed_or_fails_between_pushes(daemon, program, ending):
    trainer = program(daemon)
    connect_and_train(trainer, 100, (1, 2))
    if ending == "exit":
        trainer.end()
        assert program(daemon)("pull()") == [102, 102]  # It was pushed for later.
        return
    if ending == "exception":
        assert "ZeroDivisionError" in trainer.process.communicate("1 / 0\n")[1]
    trainer.kill()
    await_over(daemon)


def test_its_ranks_are_fenced_once_one_has_died(daemon, program):
    old, new = [[program(daemon) for _ in range(2)] for _ in range(2)]
    for step in (1, 2):
        for rank, each in enumerate(old):
            each("client := rdmad.connect()")
            each(f"push({100 + step}, {step}, {rank}, 2, wait=False)")
        for each in old:
            each("client.close()")
    old[1].kill()
    new[1]("push(202, 2, 1, 2, wait=False)")
    new[0]("push(202, 2, 0, 2)")
    assert program(daemon)("pull(2)") == [202, 202]


def test_once_fenced_it_is_not_told_that_its_version_is_served(daemon, program):
    trainer, server = program(daemon), program(daemon)
    connect_and_train(trainer, 100, (1, 2))
    program(daemon, RDMAD_RUN="other")("push(905, 5)")
    assert server("pull()") == [905, 905]
    with raises(rdmad.NotFoundError, "fenced"):
        trainer("rdmad.connect().wait_installed('m', 2)")


def test_it_may_itself_start_again(daemon, program):
    trainer = program(daemon)
    assert [connect_and_train(trainer, base, (1, 2, 3)) for base in (100, 200)] == ["", "@2"]
    assert program(daemon)("pull(3)") == [203, 203]


def test_a_process_that_has_only_closed_its_client_has_gone(daemon, program):
    notebook = program(daemon)
    train(notebook, 100, (1, 2))
    notebook("client.close()")
    assert program(daemon)("push(201, 1).run") == "@2"
