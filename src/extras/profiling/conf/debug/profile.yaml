# @package _global_
# A profiler trace of ten steps, and the share of time spent waiting for data.
defaults:
  - override /logger: none

trainer:
  profile: true
  max_steps: 60
  val_every: 60
  eval_samples: 64
  cuda_graph: false  # a replay would hide the operators
