# @package _global_
# One batch, again and again. If the loss does not get near zero, something is wrong.
defaults:
  - override /logger: none

trainer:
  overfit: true
  max_steps: 200
  val_every: 50
  log_every: 10
