#!/bin/bash
# sbatch scripts/train.slurm recipe=ctc_conformer data.train=my.jsonl
#
# Five minutes before the time limit SLURM signals the tasks. Harken then saves a checkpoint and requeues the
# job, and the same command resumes. The run folder and HARKEN_CACHE must be on storage that all nodes share.
#SBATCH --job-name=harken
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit harken train "$@"
