trainer:
  strategy: ddp      # fsdp shards the weights and the optimizer, for models that outgrow one GPU
  shard_ranks: null  # under fsdp: how many ranks share one copy, such as a node's 8; null: all
