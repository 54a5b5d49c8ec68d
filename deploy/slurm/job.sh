#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#
# Runs a command on each node of a job, with a daemon beside it. It needs no root: only rdmad and
# rdmactl on the PATH, as the wheel puts them, and a working folder that all nodes share.
#
#   sbatch --nodes=4 --gpus-per-node=8 job.sh python my_loop.py
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000)) # Jobs may share a node.
each_node=(srun --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)

# Other users can reach the port, so the job has certificates of its own.
certificates=$(mktemp -d "$PWD/rdmad-certs-XXXXXX")
sockets=/tmp/rdmad-job-$SLURM_JOB_ID
daemons=''
finish() {
  [[ -z $daemons ]] || kill "$daemons" 2>/dev/null || true
  wait
  rm -rf "$certificates"
  "${each_node[@]}" rm -rf "$sockets" || true
}
trap finish EXIT
rdmactl certs "$certificates" >/dev/null

export RDMAD_SOCKET=$sockets/rdmad.sock

# Slurm would otherwise pass on the submitting shell's limit on locked memory.
"${each_node[@]}" --propagate=NONE rdmad --listen "0.0.0.0:$port" --join "${hosts%%$'\n'*}:$port" \
  --tls-dir "$certificates" --socket-access owner &
daemons=$!

"${each_node[@]}" rdmactl status --wait 120 >/dev/null
srun --overlap "$@"
