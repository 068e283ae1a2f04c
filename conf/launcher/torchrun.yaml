# Run the same command on every node, each with its own node_rank.
kind: torchrun
address: null    # node 0's
port: 29500      # a free one on node 0
node_rank: null  # this node's number, from 0
