#!/bin/bash
# One run on eight GPUs:  sbatch examples/train.sbatch experiment=oasis data.subjects=SUBJECTS.csv out=DIR
# Activate the environment first. DIR must be on a file system that all nodes share.
# A preempted job is requeued; after the time limit, submit the same command. In both cases training resumes.
#SBATCH --job-name=transmorph
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --mem=128G
#SBATCH --time=24:00:00
#SBATCH --requeue

# Keep --ntasks-per-node equal to the number of GPUs: each task uses one.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    transmorph train devices="$SLURM_NTASKS_PER_NODE" nodes="$SLURM_JOB_NUM_NODES" "$@"
