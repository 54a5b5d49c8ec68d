#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#
# Runs a command on each node of a job, with a daemon beside it. It needs no root: only the rdmad
# wheel, and a working folder that all nodes share. docs/jobs.md is the guide.
#
#   sbatch --nodes=4 --gpus-per-node=8 job.sh python my_loop.py
exec srun --overlap rdmad-job "$@"
