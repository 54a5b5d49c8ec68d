"""`rdmad.start_job()` and `rdmad-job` on a real Ray cluster, whose nodes are all this machine."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
from ray.cluster_utils import Cluster

import rdmad
from tests.docs.examples import example
from tests.jobs.launches import SCRIPTS, Launches, Rank
from tests.python.helpers import raises
from tests.system.helpers import eventually

# It runs each line of its input, and answers with the line's value.
_DRIVER = """
import contextlib, json, os, subprocess, sys
import numpy as np, ray, rdmad

def push(value):
    with rdmad.connect() as client:
        client.push("m", {"w": np.full(4, value, float)}, publication=True).wait_committed()

def pull():
    with rdmad.connect() as client:
        report = client.pull("m", into={"w": (w := np.zeros(4))}, timeout=60)
    return [w.mean(), *report.bytes_by_transport]

def ctl(command):
    import rdmad
    return json.loads(subprocess.check_output(["rdmactl", command, "--json"]))

def on(node, function, *arguments):
    task = ray.remote(function).options(num_cpus=0, resources={node: 1})
    try:
        return ray.get(task.remote(*arguments))
    except ray.exceptions.RayTaskError as error:
        raise error.cause

def start(**options):
    block.enter_context(rdmad.start_job(**options))
    return os.environ["RDMAD_SOCKET"]

answers, sys.stdout = sys.stdout, sys.stderr  # Ray prints news of its own.
ray.init(runtime_env=json.loads(sys.argv[1]))
with contextlib.ExitStack() as block:
    for line in sys.stdin:
        try:
            print(json.dumps(eval(line)), file=answers)
        except rdmad.Error as error:
            print(json.dumps({"error": type(error).__name__, "message": str(error)}), file=answers)
"""


class Lab:
    """A head node with no resources, and the nodes `a` and `b`. The second claims two GPUs."""

    def __init__(self, launches):
        self.launches = launches
        self.cluster = Cluster()
        self.add_node("head", num_cpus=0, include_dashboard=False)
        self.add_node("a", num_cpus=1)
        self.add_node("b", num_cpus=1, num_gpus=2)

    def add_node(self, name, **options):
        # The mark goes to every worker and daemon, so `launches` can find them.
        small = {"object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
        variables = self.launches.environment()
        return self.cluster.add_node(resources={name: 1}, env_vars=variables, **small, **options)

    def python(self, source, *arguments, wrapper=()):
        command = [*wrapper, sys.executable, "-c", source, *arguments]
        return self.launches.start(*command, RAY_ADDRESS=self.cluster.address)

    def driver(self, wrapper=(), runtime_env=None):
        return Rank(self.python(_DRIVER, json.dumps(runtime_env), wrapper=wrapper))

    def folders(self):
        lines = [Path(f"/proc/{pid}/cmdline").read_text() for pid in self.launches.daemons()]
        return [Path(line.partition("--tls-dir=")[2].partition("\0")[0]) for line in lines]

    def assert_nothing_left(self, folders=()):
        eventually(lambda: not self.launches.daemons() and not self.launches.supervisors(), 60)
        assert [folder for folder in folders if folder.exists()] == []


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as scratch,
        Launches(tmp_path_factory.mktemp("ray")) as launches,
        pytest.MonkeyPatch.context() as patch,
    ):
        for where_ray_writes in ("HOME", "RAY_TMPDIR"):
            patch.setenv(where_ray_writes, scratch)
        made = Lab(launches)
        yield made
        made.cluster.shutdown()


@pytest.mark.short
def test_the_manuals_driver_syncs_and_leaves_nothing(lab):
    driver = lab.python(example("docs/jobs.md", "STRICT_SPREAD").text)
    assert "pulled 7.0" in driver.communicate()[0].splitlines()
    assert driver.returncode == 0
    assert lab.launches.daemons() == []
    lab.assert_nothing_left()


@pytest.mark.short
def test_a_killed_driver_leaves_nothing(lab):
    driver = lab.driver()
    driver.do("start()")
    folders = lab.folders()
    assert len(folders) == 3
    driver.do("on('a', push, 5)")
    assert driver.do("on('b', pull)") == driver.do("pull()") == [5, "tcp"]
    assert driver.do("on('b', ctl, 'doctor')")["protection"]["tcp"] == "encrypted"
    eventually(lambda: driver.do("ray.available_resources()").get("CPU") == 2)
    assert driver.do("ray.available_resources()")["GPU"] == 2
    driver.kill()
    lab.assert_nothing_left(folders)


def test_nodes_come_and_go(lab):
    driver = lab.driver()
    driver.do("start()")
    driver.do("on('a', push, 5)")
    driver.send("on('late', pull)")  # It runs the moment that the node is there.
    late = lab.add_node("late", num_cpus=1)
    assert driver.answer() == [5, "tcp"]
    idle = lab.add_node("idle", num_cpus=0)
    eventually(lambda: len(driver.do("ctl('peers')")["peers"]) == 4, 60)
    folders = lab.folders()

    for node in (late, idle):
        lab.cluster.remove_node(node, allow_graceful=False)
    eventually(lambda: len(lab.launches.daemons()) == 3)
    driver.do("on('a', push, 6)")
    assert driver.do("on('b', pull)") == [6, "tcp"]
    driver.do("block.close()")
    lab.assert_nothing_left(folders)


def test_jobs_and_blocks_keep_apart(lab):
    ours, theirs = lab.driver(), lab.driver()
    theirs.do("start()")
    theirs.do("on('a', push, 1)")
    with raises(rdmad.UnavailableError, "cannot reach rdmad"):
        ours.do("on('a', pull)")
    with raises(rdmad.InvalidArgumentError, "the daemon did not start", "plenty"):
        ours.do("start(host_memory='plenty')")
    for value in (2, 3):
        ours.do("start()")
        ours.do(f"on('a', push, {value})")
        assert (ours.do("on('b', pull)")[0], theirs.do("on('b', pull)")[0]) == (value, 1)
        ours.do("block.close()")
    theirs.send("1 / 0")
    assert theirs.process.wait() == 1
    ours.kill()
    lab.assert_nothing_left()


def test_the_wrapper_serves_a_driver_that_knows_nothing_of_it(lab):
    wrapper = [sys.executable, SCRIPTS / "rdmad-job"]  # This environment's Python has Ray.
    driver = lab.driver(wrapper, runtime_env={"env_vars": {"ITS_OWN": "kept"}})  # As verl's has.
    assert driver.do("on('a', os.getenv, 'ITS_OWN')") == "kept"
    driver.do("on('a', push, 5)")
    assert driver.do("on('b', pull)") == driver.do("pull()") == [5, "tcp"]
    driver.do("start()")
    folders = lab.folders()
    assert len(folders) == 3
    driver.process.stdin.close()
    assert driver.process.wait() == 0
    lab.assert_nothing_left(folders)
