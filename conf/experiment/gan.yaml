# @package _global_
# Two optimizers with alternating updates. Pictures go to RUN/media.
defaults:
  - override /task: gan
  - override /model: gan
  - override /schedule: constant

data:
  batch_size: 64

optimizer:
  lr: 5e-4
  betas: [0.5, 0.999]
  weight_decay: 0.0

checkpoint:
  monitor: val/moment_gap
  mode: min
