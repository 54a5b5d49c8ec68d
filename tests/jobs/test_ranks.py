"""How a job starts and ends. Its ranks are real processes with srun's variables, on loopback."""

import json
import os
import shutil
import signal
import socket
import ssl
import stat
import subprocess
from pathlib import Path

import pytest

import rdmad
from tests.docs.examples import example
from tests.jobs.launches import srun_tasks
from tests.python.helpers import raises
from tests.system.helpers import eventually
from tools.cluster import finish, start


def start_all(launches, tasks):
    ranks = [launches.rank(task) for task in tasks]
    return ranks, [rank.answer() for rank in ranks]


def finish_all(ranks):
    for rank in ranks:
        rank.send("finish")
    assert [rank.process.wait() for rank in ranks] == [0] * len(ranks)


def ctl(socket, *arguments):
    return finish(start("rdmactl", *arguments, "--json", "--socket", socket))


def card_of(launches, node):
    return eventually(lambda: next(launches.folder.glob(f".rdmad-job-*/{node}"), None))


def test_a_node_that_finishes_first_still_serves(launches):
    tasks = srun_tasks(2, 2, 1)
    for task in tasks:
        task |= {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "CUDA_VISIBLE_DEVICES": "3"}
    ranks, sockets = start_all(launches, tasks)
    assert [sockets.index(each) for each in sockets] == [0, 0, 2, 2, 4]
    assert len(launches.daemons()) == 3
    for daemon in launches.daemons():
        assert b"CUDA_VISIBLE_DEVICES" not in Path(f"/proc/{daemon}/environ").read_bytes()
    assert stat.S_IMODE(Path(sockets[0]).parent.stat().st_mode) == 0o700
    protection = ctl(sockets[4], "doctor")["protection"]
    assert (protection["control"], protection["tcp"]) == ("encrypted", "encrypted")

    *early, last = ranks
    ranks[2].do("push(5)")
    for rank in early:
        rank.send("finish")
    assert last.do("pull()") == [5, "tcp"]
    last.do("push(6)")  # A commit needs the first node's catalog.
    assert [rank.process.poll() for rank in early] == [None] * 4
    last.send("finish")
    assert [rank.process.wait() for rank in ranks] == [0] * 5
    assert launches.daemons() == []
    launches.assert_nothing_left(*sockets)


def test_modules_in_the_working_folder_are_not_imported(launches):
    for name in ("secrets", "ssl"):
        (launches.folder / f"{name}.py").write_text("raise SystemExit('imported')")
    jobs = [launches.start("rdmad-job", "true", **task) for task in srun_tasks(1, 1)]
    assert [job.wait() for job in jobs] == [0, 0]


def test_the_daemon_outlives_any_one_rank_but_not_the_last(launches):
    tasks = srun_tasks(3)
    first = launches.rank(tasks[0])
    eventually(launches.daemons)  # So it is the one that started the daemon.
    second, third = (launches.rank(task) for task in tasks[1:])
    sockets = [rank.answer() for rank in (first, second, third)]
    first.do("push(5)")
    first.kill()
    second.send("sys.exit(3)")
    assert second.process.wait() == 3
    assert third.do("pull()")[0] == 5

    child = third.do("os.fork() or __import__('time').sleep(1000)")  # As a data loader's worker.
    third.kill()
    eventually(lambda: launches.running() == [child])
    os.kill(child, signal.SIGKILL)
    launches.assert_nothing_left(*sockets)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_fails_waits_for_nobody_and_keeps_nobody_waiting(launches, failing):
    ranks, sockets = start_all(launches, srun_tasks(1, 1))
    ranks[failing].send("1 / 0")
    assert ranks[failing].process.wait() == 1
    assert not Path(sockets[failing]).parent.exists()
    finish_all([ranks[1 - failing]])
    launches.assert_nothing_left(*sockets)


def test_a_kill_of_every_process_leaves_no_key(launches):
    _, sockets = start_all(launches, srun_tasks(1, 1))
    folders = [Path(each).parent for each in sockets]
    assert all("PRIVATE KEY" in (folder / "tls.key").read_text() for folder in folders)
    for pid in launches.supervisors():
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not launches.daemons() and not launches.supervisors())
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"PRIVATE KEY" in path.read_bytes()] == []

    launches.rank({}).answer()  # The next job tidies up.
    assert [folder for folder in folders if folder.exists()] == []


def test_jobs_and_blocks_keep_apart(launches):
    ours = [launches.rank(task, {}, {}) for task in srun_tasks(1, 1)]
    theirs, sockets = start_all(launches, srun_tasks(1, 1))
    theirs[0].do("push(1)")
    for value in (2, 3):
        sockets += [rank.answer() for rank in ours]
        ours[0].do(f"push({value})")
        assert (ours[1].do("pull()"), theirs[1].do("pull()")) == ([value, "tcp"], [1, "tcp"])
        for rank in ours:
            rank.send("finish")
    assert len(set(sockets)) == 6
    finish_all(theirs)
    launches.assert_nothing_left(*sockets)


@pytest.mark.parametrize("broken", [0, 1])
def test_every_rank_hears_why_a_daemon_did_not_start(launches, broken):
    tasks = srun_tasks(1, 2, 1)
    for task in tasks:
        task["RDMAD_HOST_MEMORY"] = "plenty" if task["SLURM_NODEID"] == str(broken) else "1GiB"
    for rank in [launches.rank(task) for task in tasks]:
        with raises(rdmad.InvalidArgumentError, f"-{broken}: the daemon did not start", "plenty"):
            rank.answer()
    launches.assert_nothing_left()


def test_every_rank_hears_why_the_first_node_has_no_port(launches):
    first, second = srun_tasks(1, 1)
    nowhere = {"listen": "192.0.2.1:0"}  # No interface has this address, so the bind fails.
    for rank in [launches.rank(first, nowhere), launches.rank(second)]:
        with raises(rdmad.UnavailableError, "-0: cannot start the daemon", "192.0.2.1"):
            rank.answer()
    launches.assert_nothing_left()


def test_a_timeout_says_who_is_missing(launches):
    waits = {
        "only 1 of its 2 ranks": srun_tasks(2)[0],
        "number 1, 2 did not join": srun_tasks(1, 1, 1)[0],
        "could not join node 0": srun_tasks(1, 1)[1],
    }
    ranks = {phrase: launches.rank(task, {"timeout": 0.1}) for phrase, task in waits.items()}
    for phrase, rank in ranks.items():
        with raises(rdmad.DeadlineExceededError, phrase, "timeout="):
            rank.answer()
    launches.assert_nothing_left()


@pytest.mark.parametrize("first", [0, 1])
def test_cards_from_an_earlier_attempt_do_no_harm(launches, first):
    tasks = srun_tasks(1, 1)
    for node, task in enumerate(tasks):
        rank = launches.rank(task)
        shutil.move(card_of(launches, node), launches.folder / f"old-{node}")
        rank.kill()
        eventually(lambda: not launches.running())
    (board,) = launches.folder.glob(".rdmad-job-*")
    for node in (0, 1):
        shutil.copy(launches.folder / f"old-{node}", board / str(node))

    ranks = [launches.rank(tasks[first])]
    old = (launches.folder / f"old-{first}").read_text()
    eventually(lambda: card_of(launches, first).read_text() != old)
    ranks.append(launches.rank(tasks[1 - first]))
    sockets = [rank.answer() for rank in ranks]
    finish_all(ranks)
    launches.assert_nothing_left(*sockets)


def test_the_key_goes_only_to_a_token_that_is_on_the_board(launches):
    tasks = srun_tasks(1, 1)
    ranks = [launches.rank(tasks[0])]
    posted = card_of(launches, 0).read_text()
    assert "PRIVATE" not in posted
    card = json.loads(posted)
    context = ssl.create_default_context(cadata=card["ca"])
    plain = socket.create_connection((card["host"], card["port"]))
    with context.wrap_socket(plain, server_hostname="rdmad") as caller:
        caller.sendall(b'{"node": 1, "token": "wrong"}\n')
        ranks.append(launches.rank(tasks[1]))
        sockets = [rank.answer() for rank in ranks]
        finish_all(ranks)
        assert caller.recv(1) == b""
    launches.assert_nothing_left(*sockets)


def test_a_folder_that_others_can_write_is_refused(launches):
    task = srun_tasks(1, 1)[0]
    (board := launches.folder / f".rdmad-job-{task['SLURM_JOB_ID']}.0.0.0").mkdir()
    board.chmod(0o777)
    with raises(rdmad.FailedPreconditionError, "other users can write", "RDMAD_JOB_DIR"):
        launches.rank(task).answer()


def test_a_warning_signal_harms_nothing_and_a_crash_is_reported(launches):
    rank = launches.rank({}, stderr=subprocess.PIPE)
    socket = rank.answer()
    for pid in launches.supervisors() + launches.daemons():  # As `sbatch --signal` does.
        os.kill(pid, signal.SIGUSR1)
    rank.do("push(1)")
    os.kill(*launches.daemons(), signal.SIGKILL)
    assert any("has exited, with status -9" in line for line in rank.process.stderr)
    with raises(rdmad.UnavailableError, "cannot reach rdmad"):
        rank.do("pull()")
    launches.assert_nothing_left(socket)


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"WORLD_SIZE": "2"}, "neither torchrun nor srun"),
        ({"RAY_ADDRESS": "auto"}, "call ray.init() before"),
        ({"TORCHELASTIC_RUN_ID": "x"}, "MASTER_ADDR is not set"),
        ({"SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "x"}, "not a whole number"),
    ],
)
def test_a_job_that_cannot_be_joined_is_refused(monkeypatch, variables, phrase):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with raises(rdmad.FailedPreconditionError, phrase), rdmad.start_job():
        pytest.fail("it started")


def test_misuse_is_explained():
    with raises(rdmad.InvalidArgumentError, "chooses join itself"):
        rdmad.start_job(join="node-0:7450")
    with pytest.warns(rdmad.UsageWarning, match="has started nothing"):
        rdmad.start_job()


def test_the_decorator_of_the_manual(monkeypatch):
    monkeypatch.setenv("RDMAD_SOCKET", "/earlier")
    seen = {}

    def model():
        seen.update(ctl(os.environ["RDMAD_SOCKET"], "status"), socket=os.environ["RDMAD_SOCKET"])
        with pytest.warns(rdmad.UsageWarning, match="running already"), rdmad.start_job(keep=1):
            assert os.environ["RDMAD_SOCKET"] == seen["socket"]
        yield "w", b"weights"

    example("docs/jobs.md", "@rdmad.start_job(").run(rdmad=rdmad, model=model())
    assert seen["memory"]["budget_bytes"] == 1 << 30
    assert os.environ["RDMAD_SOCKET"] == "/earlier"
    assert not Path(seen["socket"]).parent.exists()
