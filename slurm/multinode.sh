#!/usr/bin/env bash
# From the project's root: sbatch [sbatch flags] slurm/multinode.sh [overrides]
# Flags replace the lines below, as in: sbatch -N 4 --gpus-per-node=8 slurm/multinode.sh seed=1
#SBATCH --job-name=instep
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --mincpus=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# SLURM runs a spooled copy of this file, so $0 does not lead to the project.
project=${INSTEP_PROJECT:-$SLURM_SUBMIT_DIR}
requeue=false
trap 'requeue=true' USR1

# ---- Your site's modules and environment go here --------------------------------------------
# module load cuda
# export NCCL_SOCKET_IFNAME=ib0
if [[ -f $project/.venv/bin/activate ]]; then
    # shellcheck source=/dev/null
    source "$project/.venv/bin/activate"
fi
# ----------------------------------------------------------------------------------------------

python=${INSTEP_PYTHON:-python3}
if [[ ! -f $project/src/train.py ]]; then
    echo "There is no src/train.py in $project. Submit from the project's root." >&2
    exit 2
fi

# This script runs on the first node, where rank 0 will listen. A node's name may not resolve.
MASTER_ADDR=$(scontrol show node "$SLURMD_NODENAME" | grep -o 'NodeAddr=[^ ]*' | cut -d= -f2)
MASTER_PORT=$("$python" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
export MASTER_ADDR MASTER_PORT

# One task for each GPU; in a job with no GPUs, --ntasks-per-node.
ranks=${SLURM_GPUS_ON_NODE:-0}
((ranks > 0)) || ranks=${SLURM_NTASKS_PER_NODE:-1}
# The tasks get all of the job's GPUs and CPUs, however those were asked for.
unset SLURM_GPUS_PER_NODE SLURM_CPUS_PER_GPU SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
cpus=$(grep -oE '(^|,)[0-9]+' <<<"$SLURM_JOB_CPUS_PER_NODE" | tr -d , | sort -n | head -1)
if ((cpus < ranks)); then
    echo "This job has $cpus CPUs for $ranks ranks on a node. Raise --cpus-per-task." >&2
    exit 2
fi

# Bash runs a trap only between commands, hence `&` and `wait`.
srun --ntasks=$((SLURM_JOB_NUM_NODES * ranks)) --ntasks-per-node="$ranks" --kill-on-bad-exit \
    --cpus-per-task=$((cpus / ranks)) "$python" "$project/src/train.py" "$@" &
step=$!
trap 'requeue=true; kill -USR1 $step' USR1 # the time limit is near: save, then come back
trap : TERM                                # the ranks get it too; stay until they have saved
if $requeue; then kill -USR1 $step; fi
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

# SIGTERM is either scancel or preemption. Only a preempted job still runs, with a PreemptTime.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $job == *JobState=RUNNING* ]] && ((status > 128)); then
    if $requeue || ((status == 128 + 10)) || [[ $job =~ PreemptTime=[0-9] ]]; then
        echo "Requeueing job $SLURM_JOB_ID."
        scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    fi
fi
exit $status
