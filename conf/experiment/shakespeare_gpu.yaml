# @package _global_
# nanoGPT's larger character recipe, with 10.6 million parameters: add data.root=FILE.
defaults:
  - optional /cuda_graph: auto  # extras/cuda_graph
  - shakespeare
  - _self_

model:
  layers: 6
  heads: 6
  width: 384
  dropout: 0.2

data:
  context: 256
  batch_size: 64

optimizer:
  lr: 1e-3

trainer:
  max_steps: 5000
  val_every: 250
