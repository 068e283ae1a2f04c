# @package _global_
# A short Fashion-MNIST recipe for one GPU. docs/examples.md has its aim.
defaults:
  - optional /cuda_graph: auto  # extras/cuda_graph
  - override /data: fashion_mnist
  - override /model: deep_cnn
  - override /schedule: linear

data:
  batch_size: 512
  eval_batch_size: 1024
  val_fraction: 0.01

model:
  average_flips: true

task:
  label_smoothing: 0.1

optimizer:
  lr: 4e-3
  weight_decay: 0.1

schedule:
  warmup_steps: 500

trainer:
  max_epochs: 22
  val_every: 100000  # only at the end: the last weights are the best
