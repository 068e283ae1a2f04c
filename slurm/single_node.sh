#!/usr/bin/env bash
# From the project's root: sbatch [sbatch flags] slurm/single_node.sh [overrides]
# The same job as slurm/multinode.sh, which also holds your site's modules and environment.
#SBATCH --job-name=instep
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --mincpus=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

exec bash "$SLURM_SUBMIT_DIR/slurm/multinode.sh" "$@"
