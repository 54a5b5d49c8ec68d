"""The batch script on two nodes, with a stand-in for srun."""

from tests.deploy.helpers import DEPLOY
from tests.jobs.launches import Launches, srun_tasks
from tools import weights

_SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


def test_the_job_has_daemons_and_leaves_nothing(tmp_path, model, model_file):
    (tmp_path / "srun").write_text(_SRUN)
    (tmp_path / "srun").chmod(0o755)
    push, pull = f"rdmactl push policy {model_file}", "rdmactl pull policy out --version 1"
    work = f"echo $RDMAD_SOCKET; if [ $SLURM_NODEID = 0 ]; then {push}; else {pull}; fi >&2"
    with Launches(tmp_path) as launches:
        job = launches.start(DEPLOY / "slurm/job.sh", "sh", "-c", work, **srun_tasks(1, 1)[0])
        sockets = set(job.communicate()[0].split())
        assert (job.returncode, len(sockets)) == (0, 2)
        assert weights.load(tmp_path / "out/model.safetensors") == model
        launches.assert_nothing_left(*sockets)
