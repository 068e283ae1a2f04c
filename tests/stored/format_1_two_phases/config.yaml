seed: 0
run_dir: /tmp/format_1_two_phases
resume: null
init_from: null
vars: {}
data:
  batch_size: 64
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
  monitor: val/moment_gap
  mode: min
  every: null
  interval: 5m
model:
  _target_: ${pkg:models.gan.GAN}
  noise_size: 2
  width: 1
task:
  _target_: ${pkg:tasks.gan.Adversarial}
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.0005
  betas:
  - 0.5
  - 0.999
  weight_decay: 0.0
schedule:
  _target_: ${pkg:engine.schedules.Schedule}
  warmup_steps: 0
trainer:
  gpus: 1
  nodes: 1
  device: cpu
  max_epochs: 20
  max_steps: 8
  max_time: 0.001s
  val_every: 2
  log_every: 3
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
