"""`rdmad-job`."""

import signal
import subprocess
import sys

import pytest

from tests.docs.examples import example
from tests.jobs.launches import srun_tasks
from tools import weights


def test_the_manuals_script_gives_each_node_its_role(launches, model, model_file):
    scripts = {
        "node.sh": example("docs/jobs.md", "# node.sh", "sh").text,
        "train.sh": f"#!/bin/sh\nexec rdmactl push policy {model_file}",
        "serve.sh": "#!/bin/sh\nexec rdmactl pull policy out --version 1",
    }
    for name, text in scripts.items():
        (launches.folder / name).write_text(text)
        (launches.folder / name).chmod(0o755)
    nodes = [launches.start("rdmad-job", "./node.sh", **task) for task in srun_tasks(1, 1)]
    assert [node.wait() for node in nodes] == [0, 0]
    assert weights.load(launches.folder / "out/model.safetensors") == model
    launches.assert_nothing_left()


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["--", "sh", "-c", 'echo "$1" >&2; exit 7', "sh", "--timeout"], 7, "--timeout"),
        (["no-such-program"], 127, "cannot run 'no-such-program'"),
        (["--timeout=-1", "true"], 2, "give a number of seconds"),
        ([], 2, "give a command"),
    ],
)
def test_the_status_is_the_commands(launches, arguments, status, phrase):
    job = launches.start("rdmad-job", *arguments, stderr=subprocess.PIPE)
    assert phrase in job.communicate()[1]
    assert job.returncode == status
    launches.assert_nothing_left()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 128 + signal.SIGTERM), (signal.SIGKILL, -9)]
)
def test_a_signal_ends_the_command_and_the_daemon(launches, number, status):
    job = launches.start("rdmad-job", "sh", "-c", "echo $RDMAD_SOCKET; exec sleep 1000")
    socket = job.stdout.readline().strip()
    job.send_signal(number)
    assert job.wait() == status
    launches.assert_nothing_left(socket)


def test_a_signal_that_comes_while_the_command_starts_is_passed_on(launches):
    script = """
import signal, subprocess
from rdmad._launch import command

class Interrupted(subprocess.Popen):
    def __init__(self, arguments, **options):
        super().__init__(arguments, **options)
        if arguments[0] == "sleep":
            signal.raise_signal(signal.SIGTERM)

subprocess.Popen = Interrupted
command.main()
"""
    job = launches.start(sys.executable, "-c", script, "sleep", "1000")
    assert job.wait() == 128 + signal.SIGTERM
    launches.assert_nothing_left()


def test_under_nohup_the_command_ignores_a_hangup(launches):
    job = launches.start("nohup", "rdmad-job", "sh", "-c", "kill -HUP $$; echo alive")
    assert job.communicate()[0] == "alive\n"
