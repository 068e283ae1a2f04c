#!/usr/bin/env bash
# From the project's root: sbatch [sbatch flags] slurm/multinode.sh [overrides]
# Flags replace the lines below, as in: sbatch -N 4 --gpus-per-node=8 slurm/multinode.sh seed=1
# To ask for GPUs in another way, such as --gres, submit slurm/own_flags.sh instead.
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

refuse() {
    echo "$*" >&2
    exit 2
}

python=${INSTEP_PYTHON:-python3}
if [[ ! -f $project/src/train.py ]]; then
    refuse "There is no src/train.py in $project. Submit from the project's root."
fi

# A job inherits the variables of the shell that submitted it, which may itself be in a job.
unset SLURM_PTY_PORT SLURM_STEP_ID SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE
unset RANK LOCAL_RANK WORLD_SIZE
# The tasks need this script's variables, also where the site sets SBATCH_EXPORT=NONE.
export SLURM_EXPORT_ENV=ALL

# ---- One task for each GPU that was asked for. In a job with no GPUs, --ntasks-per-node.
nodes=$SLURM_JOB_NUM_NODES
tasks=${SLURM_NTASKS_PER_NODE:-$(((${SLURM_NTASKS:-1} + nodes - 1) / nodes))}
gpus_per_task=${SLURM_GPUS_PER_TASK:-0}
if [[ ${SLURM_TRES_PER_TASK:-} =~ gres[/:]gpu[^,]* ]]; then # where a newer SLURM puts it
    gpus_per_task=${BASH_REMATCH[0]}
fi
# The tasks share all GPUs of a node, however those were asked for: NCCL must see them all.
unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND
unset SLURM_CPUS_PER_GPU SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
gpus=$((${gpus_per_task##*[:=]} * tasks))
if ((gpus == 0 && ${SLURM_GPUS_ON_NODE:-0} > 0)); then
    # An --exclusive job holds every GPU, but a step gets only those asked for. So ask a step.
    unset SLURM_GPUS_ON_NODE
    # shellcheck disable=SC2016
    counts=$(srun --ntasks="$nodes" --ntasks-per-node=1 sh -c 'echo ${SLURM_GPUS_ON_NODE:-0}') || exit
    gpus=$(sort -u <<<"$counts")
    [[ $gpus =~ ^[0-9]+$ ]] ||
        refuse "This job's nodes have ${counts//$'\n'/, } GPUs. Ask for them with --gpus-per-node."
fi
ranks=${SLURM_NTASKS_PER_NODE:-1}
gpu_flags=()
if ((gpus > 0)); then
    ranks=$gpus
    gpu_flags=(--gpus-per-node="$gpus")
fi

cpus=$(grep -oE '(^|,)[0-9]+' <<<"$SLURM_JOB_CPUS_PER_NODE" | tr -d , | sort -n | head -1)
more_cpus="Submit it with --ntasks-per-node=$ranks --cpus-per-task=4."
((cpus >= ranks)) || refuse "This job has $cpus CPUs for $ranks ranks on a node. $more_cpus"
((cpus >= 2 * gpus)) || echo "Each GPU has only one CPU, which may be slow. $more_cpus" >&2

# ---- Start the ranks. This script runs on the first node, where rank 0 will listen.
endpoint=$("$python" "$project/slurm/endpoint.py") || exit
export MASTER_ADDR=${endpoint% *} MASTER_PORT=${endpoint#* }
export INSTEP_FAILED_STEPS="" # for launcher.restarts
on_every_gpu=(srun --ntasks=$((nodes * ranks)) --ntasks-per-node="$ranks"
    --cpus-per-task=$((cpus / ranks)) "${gpu_flags[@]}" --kill-on-bad-exit)
# A sweep deals the job's GPUs out itself.
if [[ " $* " =~ \ (-m|--multirun|sweep=[a-z]+)\  && $* == *launcher.parallel=* ]]; then
    on_every_gpu=()
    ((gpus == 0)) || export SLURM_GPUS_PER_NODE=$gpus
fi
while true; do
    # Bash runs a trap only between commands, hence `&` and `wait`.
    "${on_every_gpu[@]}" "$python" "$project/src/train.py" "$@" &
    step=$!
    trap 'requeue=true; kill -USR1 $step' USR1 # the time limit is near: save, then come back
    trap : TERM                                # the ranks get it too; stay until they have saved
    if $requeue; then kill -USR1 $step; fi
    while kill -0 $step 2>/dev/null; do wait $step; done
    wait $step
    status=$?

    job=$(scontrol show job "$SLURM_JOB_ID")
    [[ $job == *JobState=RUNNING* ]] || break # as after scancel
    ((status != 0 && status != 2)) || break   # finished, or refused
    # SIGTERM is either scancel or preemption. Only a preempted job still runs, with a PreemptTime.
    if $requeue || ((status == 128 + 10)) || [[ $job =~ PreemptTime=[0-9] ]]; then
        ((status > 128)) || break
        echo "Requeueing job $SLURM_JOB_ID."
        scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
        break
    fi
    ((status != 128 + 2 && status != 128 + 15)) || break # someone has stopped the ranks
    # With this variable, the command only says whether launcher.restarts allows another try.
    answer=$(INSTEP_ASK_RESTART=1 "$python" "$project/src/train.py" "$@") || break
    INSTEP_FAILED_STEPS=${answer##*$'\n'}
done
exit "$status"
