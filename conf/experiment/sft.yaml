# @package _global_
# Fine-tunes a Hugging Face model with LoRA: add model.name=NAME data.root=FILE.
defaults:
  - optional /frozen_weights: left_out  # extras/frozen_weights
  - override /task: sft
  - override /model: hf
  - override /data: pairs
  - override /schedule: linear

optimizer:
  lr: 2e-4  # for LoRA. With model.lora=null, try 2e-5
  weight_decay: 0.0

trainer:
  max_epochs: 3
  clip_norm: 1.0
  log_every: 10
