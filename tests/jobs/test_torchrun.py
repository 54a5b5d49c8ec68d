"""Two nodes under the real torchrun, both on this machine."""

import json
import sys

from tests.docs.examples import example
from tests.system.helpers import eventually
from tools.cluster import reserved_port

# In its first attempt, a rank of the second node is killed. In its second, it pulls until it fails.
_RESTARTED = """
import json, os, pathlib, subprocess, time
import numpy as np, torch.distributed as dist, rdmad

with rdmad.start_job(), rdmad.connect() as client:
    attempt = 2 if pathlib.Path("killed").exists() else 1
    if attempt == 1:
        dist.init_process_group("gloo")
        dist.barrier()
    if os.environ["RANK"] == "0":
        client.push("m", {"w": np.full(4, attempt, float)}, version=1)
    client.pull("m", into={"w": (w := np.zeros(4))}, version=1)
    if attempt == 1:
        dist.barrier()
        if os.environ["RANK"] == "1":
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), 9)
        time.sleep(1000)
    doctor = json.loads(subprocess.check_output(["rdmactl", "doctor", "--json"]))
    print(json.dumps([w.mean(), doctor["protection"]["tcp"], os.environ["RDMAD_SOCKET"]]))
    while True:
        client.pull("m", version=1, timeout=10)
        time.sleep(0.1)
"""


def torchrun(launches, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *arguments]
    return launches.start(*command, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


def test_the_manuals_loop_syncs_and_leaves_nothing(launches):
    (launches.folder / "loop.py").write_text(example("docs/jobs.md", "# loop.py").text)
    with reserved_port() as port:
        master = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes = [torchrun(launches, f"--node-rank={n}", *master, "loop.py") for n in (0, 1)]
        assert [node.communicate()[0] for node in nodes] == ["", "pulled 7.0\n"]
    assert [node.returncode for node in nodes] == [0, 0]
    assert launches.daemons() == []
    launches.assert_nothing_left()


def test_a_restart_gets_new_daemons_and_a_killed_agent_leaves_none(launches):
    (launches.folder / "loop.py").write_text(_RESTARTED)
    with reserved_port() as port:
        elastic = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--max-restarts=1"]
        nodes = [torchrun(launches, *elastic, "--local-addr=127.0.0.1", "loop.py") for _ in (0, 1)]
        answers = [next(line for line in node.stdout if line.startswith("[2")) for node in nodes]
        values, protections, sockets = zip(*map(json.loads, answers), strict=True)
        assert (values, protections) == ((2, 2), ("encrypted", "encrypted"))
        assert len(launches.daemons()) == len(set(sockets)) == 2
        for node in nodes:
            node.kill()
    eventually(lambda: not launches.daemons())
    launches.assert_nothing_left(*sockets)
