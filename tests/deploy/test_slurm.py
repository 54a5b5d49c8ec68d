"""The example job on one node, with stand-ins for Slurm's two commands."""

import os
import subprocess
from pathlib import Path

from tests.deploy.helpers import DEPLOY
from tools import weights
from tools.cluster import BIN, clean_environment

STAND_INS = {
    "scontrol": "echo 127.0.0.1",
    "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
}


def test_the_job_has_a_daemon_and_leaves_nothing(tmp_path, model, model_file):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = clean_environment(
        PATH=f"{tmp_path}:{BIN}:{os.environ['PATH']}",
        SLURM_JOB_ID=str(os.getpid()),
        SLURM_JOB_NODELIST="one",
        SLURM_JOB_NUM_NODES="1",
    )
    work = f"rdmactl push policy {model_file} && rdmactl pull policy out"
    command = [DEPLOY / "slurm/job.sh", "sh", "-c", work]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    assert weights.load(tmp_path / "out/model.safetensors") == model
    assert list(tmp_path.glob("rdmad-certs-*")) == []
    assert not Path(f"/tmp/rdmad-job-{os.getpid()}").exists()
