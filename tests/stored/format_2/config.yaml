seed: 0
run_dir: /tmp/format_2
resume: null
init_from: null
vars: {}
checkpoint:
  keep: 1
  keep_every: null
  monitor: val/loss
  mode: min
  every: null
  interval: 5m
  save_frozen: true
launcher:
  restarts: 0
  kind: local
trainer:
  gpus: 2
  nodes: 1
  device: cpu
  strategy: fsdp
  shard_ranks: null
  max_epochs: 20
  max_steps: 12
  max_tokens: null
  max_time: 0.001s
  val_every: 2
  log_every: 3
  precision: auto
  accumulate: 1
  slices: null
  clip_norm: 1
  compile: false
  recompute: false
  cuda_graph: auto
  skip_nonfinite: 0
  deterministic: false
  sync_batchnorm: false
  find_unused_parameters: false
  timeout: 10m
  eval_samples: null
  overfit: false
  profile: false
data:
  batch_size: 128
  eval_batch_size: null
  num_workers: 0
  skip_unreadable: 0
  _target_: ${pkg:data.fashion_mnist.sample}
  root: null
  augment: false
  folds: null
  fold: 0
  balanced: false
callbacks: {}
model:
  _target_: ${pkg:models.mlp.MLP}
  hidden: 3
  outputs: null
task:
  _target_: ${pkg:tasks.classify.Classify}
  label_smoothing: 0.0
  ema: 0.5
  backbone_lr_scale: 1.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
schedule:
  _target_: ${pkg:engine.schedules.Cosine}
  warmup_steps: 0
  final: 0.0
logger:
  kind: none
