# @package _global_
# Embeddings from a contrastive loss whose negatives span all ranks.
defaults:
  - override /task: retrieval

model:
  outputs: 64  # the size of an embedding

early_stop:
  monitor: val/recall@1
  mode: max
  patience: 5
  min_delta: 0.0
