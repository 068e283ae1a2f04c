#!/usr/bin/env bash
# scripts/torchrun.sh [overrides] runs src/train.py under torchrun.
#
#   NPROC_PER_NODE  ranks on this node; by default trainer.gpus=, or every GPU, or one
#   MAX_RESTARTS    how often a failed job is restarted; it continues its run
# On several nodes, run it on each one with:
#   NNODES, NODE_RANK (from 0), MASTER_ADDR (node 0's) and, if you like, MASTER_PORT
# With NNODES=MIN:MAX, nodes may come and go, except the one at MASTER_ADDR. They need no NODE_RANK.
set -euo pipefail

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=python3
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $project/.venv/bin/python ]]; then
    python=$project/.venv/bin/python
fi

ranks=${NPROC_PER_NODE:-}
nodes=${NNODES:-}
for override in "$@"; do
    case $override in
        trainer.gpus=[0-9]*) ranks=${NPROC_PER_NODE:-${override#*=}} ;;
        trainer.nodes=[0-9]*) nodes=${NNODES:-${override#*=}} ;;
    esac
done
ranks=${ranks:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 1)')}

if [[ $nodes == *:* ]]; then
    rendezvous=(
        --nnodes="$nodes" --rdzv-backend=c10d
        --rdzv-endpoint="${MASTER_ADDR:?Set MASTER_ADDR to a node that stays}:${MASTER_PORT:-29500}"
    )
    MAX_RESTARTS=${MAX_RESTARTS:-10} # each lost node takes one
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # or torchrun hangs when a new node gets rank 0
elif ((${nodes:-1} == 1)); then
    rendezvous=(--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1) # a free port
else
    rendezvous=(
        --nnodes="$nodes"
        --node-rank="${NODE_RANK:?Set NODE_RANK to the number of this node, from 0}"
        --master-addr="${MASTER_ADDR:?Set MASTER_ADDR to the address of node 0}"
        --master-port="${MASTER_PORT:-29500}"
    )
fi

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600} # seconds to save in
exec "$python" -m torch.distributed.run "${rendezvous[@]}" --nproc-per-node="$ranks" \
    --max-restarts="${MAX_RESTARTS:-0}" --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    "$project/src/train.py" "$@"
