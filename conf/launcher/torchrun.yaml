# Run the same command on every node, each with its own node_rank.
kind: torchrun
address: null    # for launcher=torchrun: node 0's address
port: 29500      # a free port on node 0
node_rank: null  # this node's number, from 0
