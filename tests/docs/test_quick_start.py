"""The scripts of docs/quick-start.md, run as a reader runs them. They print what the page shows."""

import contextlib
import shlex

from tests.docs.examples import example, examples_of
from tests.jobs.launches import Launches
from tests.python.helpers import run_script, start_script
from tools.cluster import reserved_port


def shown_output():
    return [block.text.strip() for block in examples_of("docs/quick-start.md", "text")]


def test_in_one_process():
    printed = run_script(example("docs/quick-start.md", "rdmad.start()").text)
    assert printed in shown_output()


@contextlib.contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def test_between_a_trainer_and_a_server(daemon):
    shown = example("docs/quick-start.md", "Serving version", "text").text.splitlines()
    with running(
        start_script(example("docs/quick-start.md", "# server.py").text, daemon)
    ) as server:
        for run in ("", "@2"):
            example("docs/quick-start.md", "# trainer.py").run()
            assert [server.stdout.readline().strip() for _ in shown] == shown
            kept = daemon.ctl("ls")["versions"]
            assert [(each["version"], each["run"]) for each in kept] == [(2, run), (3, run)]


def test_between_two_nodes(tmp_path):
    (tmp_path / "sync.py").write_text(example("docs/quick-start.md", "# sync.py").text)
    with reserved_port() as port, Launches(tmp_path) as launches:
        commands = example("docs/quick-start.md", "torchrun", "sh")
        lines = commands.replacing("node-0", f"127.0.0.1 --master-port {port}").text.splitlines()
        nodes = [launches.start(*shlex.split(line, comments=True)) for line in lines]
        first, second = (node.communicate()[0].strip() for node in nodes)
        assert [node.returncode for node in nodes] == [0, 0]
    assert first == ""
    assert second == example("docs/quick-start.md", "Got ", "text").text.strip()
