# @package _global_
# Trains a GPT on token files: add data.root=FOLDER, and perhaps trainer.max_tokens=2e9.
defaults:
  - override /task: pretrain
  - override /model: gpt_pretrain
  - override /data: tokens

optimizer:
  lr: 1e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1

schedule:
  warmup_steps: 100
  final: 0.1

trainer:
  max_epochs: 1
  val_every: 1000
  clip_norm: 1.0
