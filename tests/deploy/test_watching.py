"""rdmactl top and timeline, and the shell's completion."""

import itertools
import json
import os
import pty
import shlex
import signal
import subprocess

import pytest

from tests.deploy.helpers import DEPLOY
from tests.system.helpers import eventually, fails, run
from tools.cluster import BIN, clean_environment


def test_top_shows_a_transfer_from_both_ends(cluster, puppet):
    source, sink = (cluster.node(n, "--transports=tcp", "--rate-limit=4MB/s") for n in "ab")
    puppet(source, rows=100_000).publish(3)
    puppet(sink, rows=100_000).do("stage 3 120")

    def moving(daemon, direction):
        top = daemon.ctl("top")
        return top["ports"][0][f"bytes_{direction}_per_second"] > 0 and top["transfers"]

    (pull,) = eventually(lambda: moving(sink, "received"))
    (serve,) = eventually(lambda: moving(source, "sent"))
    assert (pull["kind"], pull["version"], pull["phase"]) == ("pull", 3, "transfer")
    assert 0 < pull["done_bytes"] < pull["total_bytes"]
    assert (serve["kind"], serve["model"], serve["party"]) == ("serve", "policy", "node 'b'")
    assert "pull      policy  3" in run("rdmactl", "top", "--socket", sink.socket)[1]


def test_top_redraws_a_terminal_until_it_is_interrupted(daemon):
    ours, theirs = pty.openpty()
    command = [BIN / "rdmactl", "top", "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=theirs, env=clean_environment(TERM="xterm")) as top:
        os.close(theirs)
        screen = b""
        while screen.count(b"No transfers.") < 2:
            screen += os.read(ours, 4096)
        top.send_signal(signal.SIGTERM)
    os.close(ours)
    assert screen.count(b"\x1b[Hsolo") >= 2


def test_a_timeline_has_every_nodes_share_of_one_version(cluster, pair, puppet, tmp_path):
    reader, trainer = pair
    bystander = cluster.node("bystander")
    ranks = [puppet(trainer, rank, 2, rows=40_000) for rank in range(2)]
    server = puppet(reader, rows=40_000)
    for version in (1, 2):
        for command in (f"push {version} 30", "commit"):
            for rank in ranks:
                rank.do(command)
        server.pull(version)

    path = tmp_path / "sync.json"
    report = bystander.ctl("timeline", "policy", path, "--version=1")
    assert (report["version"], report["nodes"]) == (1, ["reader", "trainer"])
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["tid"], e["ts"]))
    tracks = {}
    for span in spans:
        tracks.setdefault((names[span["pid"]], names[span["tid"]]), []).append(span)
    phases = {key: [span["name"] for span in track] for key, track in tracks.items()}
    assert phases["trainer", "push of rank 1"] == ["allocate", "snapshot", "commit"]
    pull = ("reader", f"pull for pid {server.process.pid}")
    assert phases[pull] == ["wait", "plan", "transfer", "install"]
    read = sum(span["args"]["bytes"] for span in tracks["reader", "tcp from trainer"])
    assert read == tracks[pull][2]["args"]["bytes"] > 0
    for one, other in itertools.pairwise(spans):  # Perfetto drops spans that overlap in a thread.
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]

    trainer.process.send_signal(signal.SIGSTOP)
    report = reader.ctl("timeline", "policy", path)
    assert (report["version"], report["silent_nodes"]) == (2, ["trainer"])


def test_a_timeline_that_cannot_be_had_says_why(daemon, model_file, tmp_path):
    with fails("has no version"):
        daemon.ctl("timeline", "policy", tmp_path / "t.json")
    daemon.ctl("push", "policy", model_file)
    with fails("no node remembers version 7"):
        daemon.ctl("timeline", "policy", tmp_path / "t.json", "--version=7")
    with fails("cannot write"):
        daemon.ctl("timeline", "policy", tmp_path)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("rdmactl p", ["push", "pull", "peers"]),
        ("rdmactl --json t", ["top", "timeline", "trim"]),
        ("rdmactl pull policy out --s", ["--socket", "--shard", "--split"]),
        ("rdmactl pull ", [r"\$\(touch\ x\)"]),
        ("rdmactl pull policy ", []),
        ("rdmactl doctor --peer ", ["trainer"]),
        ("rdmad --log", ["--log-format", "--log-level"]),
    ],
)
def test_completion(pair, model_file, tmp_path, line, offered):
    pair[0].ctl("push", "$(touch x)", model_file)
    script = f"""source "$0"; COMP_WORDS=({shlex.join(line.split(" "))})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _rdmad_complete; printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "RDMAD_SOCKET": str(pair[0].socket)}
    command = ["bash", "-c", script, DEPLOY / "completion.bash"]
    output = subprocess.check_output(command, env=variables, cwd=tmp_path, text=True)
    assert output.strip().splitlines() == offered
    assert not (tmp_path / "x").exists()
