# @package _global_
# A regression with no dropout and no BatchNorm, so that any number of ranks must agree.
defaults:
  - override /data: dataset
  - override /model: bare
  - override /task: scripted
  - override /optimizer: sgd
  - override /schedule: constant
  - override /logger: none

data:
  train: {_target_: tests.curve.Curve, size: 96}
  val: {_target_: tests.curve.Curve, size: 23, seed: 1}
  batch_size: 10
  eval_batch_size: 4

task:
  _target_: tests.curve.Regress

trainer:
  device: cpu
  max_steps: 8
  val_every: 4
  log_every: 1
