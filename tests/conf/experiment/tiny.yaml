# @package _global_
# Dropout, BatchNorm, augmentation, a schedule and 13 steps an epoch, in a fraction of a second.
defaults:
  - override /data: dataset
  - override /model: net
  - override /task: scripted
  - override /logger: none

data:
  train: {_target_: tests.kit.Points, size: 211, noisy: true}
  val: {_target_: tests.kit.Points, size: 101, seed: 1}
  test: {_target_: tests.kit.Points, size: 53, seed: 2}
  batch_size: 16

optimizer:
  lr: 0.02

schedule:
  warmup_steps: 5

trainer:
  device: cpu
  max_steps: 60
  val_every: 10
  log_every: 4

checkpoint:
  keep: 2
  every: 7
