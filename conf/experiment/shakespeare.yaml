# @package _global_
# A small character GPT for a CPU: add data.root=FILE.
defaults:
  - override /task: language_model
  - override /model: gpt
  - override /data: text

optimizer:
  lr: 2e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1

schedule:
  warmup_steps: 100

trainer:
  max_steps: 2000
  val_every: 500
  clip_norm: 1.0
