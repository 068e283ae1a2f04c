# @package _global_
# A few steps of everything: training, validation, saving and testing.
defaults:
  - override /logger: none

trainer:
  max_steps: 4
  val_every: 2
  log_every: 1
  eval_samples: 64
