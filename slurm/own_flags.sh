#!/usr/bin/env bash
# From the project's root: sbatch FLAGS slurm/own_flags.sh [overrides]
# The same job as slurm/multinode.sh, but it asks for no GPUs itself. So FLAGS may ask in your site's
# way, such as --gres=gpu:a100:4, which SLURM rejects beside that script's --gpus-per-node.
#SBATCH --job-name=instep
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

exec bash "$SLURM_SUBMIT_DIR/slurm/multinode.sh" "$@"
