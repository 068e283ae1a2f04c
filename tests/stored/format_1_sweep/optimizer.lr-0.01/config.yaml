seed: 0
run_dir: /tmp/format_1_sweep/optimizer.lr-0.01
resume: null
init_from: null
vars: {}
data:
  batch_size: 128
  eval_batch_size: null
  num_workers: 0
  _target_: ${pkg:data.fashion_mnist.sample}
  root: null
  augment: false
  folds: null
  fold: 0
  balanced: false
checkpoint:
  keep: 1
  monitor: val/loss
  mode: min
  every: null
  interval: 5m
model:
  _target_: ${pkg:models.mlp.MLP}
  hidden: 2
  outputs: null
task:
  _target_: ${pkg:tasks.classify.Classify}
  label_smoothing: 0.0
  ema: null
  backbone_lr_scale: 1.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
schedule:
  _target_: ${pkg:engine.schedules.Cosine}
  warmup_steps: 0
  final: 0.0
trainer:
  gpus: 1
  nodes: 1
  device: cpu
  max_epochs: 20
  max_steps: 4
  max_time: null
  val_every: 2
  log_every: 50
  precision: auto
  accumulate: 1
  clip_norm: null
  compile: false
  cuda_graph: auto
  deterministic: false
  sync_batchnorm: false
  find_unused_parameters: false
  timeout: 10m
  eval_samples: null
  overfit: false
  profile: false
logger:
  kind: none
launcher:
  kind: local
