# What the first release (commit 7e7541c) offered. Later releases keep all of it.
# Never edit this file to make a test pass: a later release gets a file of its own.

# Public names and their members. `null` is a name that is not called.
names:
  load_config: (overrides=(), config_dir=None)
  fit: (config)
  evaluate: (ckpt, overrides=(), config_dir=None)
  Batch: null
  Data: (splits, info=<factory>, fingerprint='')
  Plan: (seed, batch_size, eval_batch_size, accumulate=1, num_workers=0, eval_samples=None, rank=0, world_size=1, device=<factory>)
  Plan.shares: ()
  Plan.train_indices: (size, start, weights=None)
  Plan.eval_indices: (size)
  Split: null
  Split.size: null
  Split.paths: null
  Split.train_batches: (plan, start)
  Split.eval_batches: (plan)
  Schedule: (warmup_steps=0)
  Schedule.factor: (steps_done, total)
  Schedule.decay: (progress)
  Schedule.observe: (metrics)
  Outputs: null
  Phase: (parameters, optimizer=None, schedule=None, loss=None, name='')
  Task: (model)
  Task.loss: (batch)
  Task.evaluate: (batch)
  Task.score: (rows)
  Task.predictions: (rows)
  Task.phases: ()
  Task.after_step: ()
  Task.trained_model: ()
  Run: (folder)
  Run.config: null
  Run.summary: null
  Run.status: null
  Run.metrics: null
  Run.history: null
  Run.predictions: null
  Run.model: null
  Run.batches: (split='test')
  load_run: (folder)
  gather: (tensor)
  Refused: null
  RunFailed: (message, details='')
  Image: (pixels)
  Image.as_rgb: ()
  Table: (columns, rows)
  Text: (text)
  Mean: (total, count)
  Mean.of: (values)
  Mean.detach: ()
  Rows: (tensor)

# The shipped `_target_` paths.
targets:
  data.cifar10.cifar10: (root=None, augment=True, val_fraction=0.05, folds=None, fold=0, balanced=False)
  data.datasets.from_datasets: (train, val=None, test=None, transform=None, eval_transform=None, collate=None, val_fraction=0.1, test_fraction=0.1, folds=None, fold=0, balanced=False, sharded=None, trained_on=None)
  data.fashion_mnist.sample: (root=None, augment=False, folds=None, fold=0, balanced=False)
  data.fashion_mnist.whole: (root=None, mirror='https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion', augment=False, val_fraction=0.05, folds=None, fold=0, balanced=False)
  data.image_folder.image_folder: (root, labels=None, size=64, channels=3, augment=True, val_fraction=0.1, test_fraction=0.1, folds=None, fold=0, balanced=False, trained_on=None)
  data.text.text: (root, context=64, val_fraction=0.1, test_fraction=0.0, trained_on=None)
  engine.schedules.Cosine: (warmup_steps=0, final=0.0)
  engine.schedules.Linear: (warmup_steps=0, final=0.0)
  engine.schedules.Plateau: (warmup_steps=0, monitor='val/loss', mode='min', patience=2, min_delta=0.0, cut=0.5)
  engine.schedules.Schedule: (warmup_steps=0)
  models.cnn.CNN: (input_shape, num_classes, width=32, hidden=128, dropout=0.25, outputs=None)
  models.deep_cnn.DeepCNN: (input_shape, num_classes, widths, average_flips=False)
  models.gan.GAN: (input_shape, noise_size=64, width=32)
  models.gpt.GPT: (vocabulary, context, layers=4, heads=4, width=128, dropout=0.0)
  models.mlp.MLP: (input_shape, num_classes=1, hidden=128, outputs=None)
  models.torchvision_model.TorchvisionModel: (name, num_classes, weights=None, outputs=None, restoring=False)
  tasks.classify.Classify: (model, classes=None, label_smoothing=0.0, ema=None, backbone_lr_scale=1.0)
  tasks.gan.Adversarial: (model)
  tasks.language_model.LanguageModel: (model, vocabulary, context, sample_length=200)
  tasks.retrieval.Retrieval: (model, ks, temperature=0.1, classes=None)

flags:
  train.py: [--multirun, -m, --config-dir, -cd, --config-name, -cn, --check]
  eval.py: [--config-dir, -cd]

groups:
  data: [cifar10, dataset, fashion_mnist, image_folder, sample, text]
  debug: [fast, overfit, profile]
  early_stop: [accuracy, loss]
  experiment: [fashion_fast, finetune, gan, retrieval, shakespeare, shakespeare_gpu]
  launcher: [local, slurm, torchrun]
  logger: [none, tensorboard, wandb]
  model: [cnn, deep_cnn, gan, gpt, mlp, resnet18]
  optimizer: [adamw, sgd]
  schedule: [constant, cosine, linear, plateau]
  sweep: [optuna]
  task: [classify, gan, language_model, retrieval]
  trainer: [default]

# The keys of each file in conf/, with their defaults. Recipes may be tuned, so they are left out.
keys:
  data/cifar10:
    _target_: '${pkg:data.cifar10.cifar10}'
    root: null
    augment: true
    val_fraction: 0.05
    folds: null
    fold: 0
    balanced: false
  data/dataset:
    _target_: '${pkg:data.datasets.from_datasets}'
    train: '???'
    val: null
    test: null
    transform: null
    eval_transform: null
    collate: null
    sharded: null
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: 0
    balanced: false
  data/fashion_mnist:
    _target_: '${pkg:data.fashion_mnist.whole}'
    root: null
    mirror: 'https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion'
    augment: true
    val_fraction: 0.05
    folds: null
    fold: 0
    balanced: false
  data/image_folder:
    _target_: '${pkg:data.image_folder.image_folder}'
    root: '???'
    labels: null
    batch_size: 32
    num_workers: 2
    size: 64
    channels: 3
    augment: true
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: 0
    balanced: false
  data/sample:
    _target_: '${pkg:data.fashion_mnist.sample}'
    root: null
    augment: false
    folds: null
    fold: 0
    balanced: false
  data/text:
    _target_: '${pkg:data.text.text}'
    root: '???'
    batch_size: 12
    eval_batch_size: 64
    context: 64
    val_fraction: 0.1
    test_fraction: 0.0
  debug/fast:
    trainer.max_steps: 4
    trainer.val_every: 2
    trainer.log_every: 1
    trainer.eval_samples: 64
  debug/overfit:
    trainer.overfit: true
    trainer.max_steps: 200
    trainer.val_every: 50
    trainer.log_every: 10
  early_stop/accuracy:
    monitor: val/accuracy
    mode: max
    patience: 3
    min_delta: 0.0
  early_stop/loss:
    monitor: val/loss
    mode: min
    patience: 3
    min_delta: 0.0
  eval:
    ckpt: null
    split: null
    run_dir: null
    trainer.gpus: auto
    trainer.nodes: auto
    trainer.device: auto
    launcher.kind: local
    logger.kind: none
  launcher/local:
    kind: local
  launcher/slurm:
    kind: slurm
    time: 4h
    partition: null
    account: null
    qos: null
    constraint: null
    gpu_type: null
    mem: null
    cpus_per_gpu: 4
    options: []
    rehearse: true
  launcher/torchrun:
    kind: torchrun
    address: null
    port: 29500
    node_rank: null
  logger/none:
    kind: none
  logger/wandb:
    kind: wandb
    project: instep
    entity: null
    name: null
    group: null
    tags: []
    mode: null
    upload_best: false
  model/cnn:
    _target_: '${pkg:models.cnn.CNN}'
    width: 32
    hidden: 128
    dropout: 0.25
    outputs: null
  model/deep_cnn:
    _target_: '${pkg:models.deep_cnn.DeepCNN}'
    widths: [64, 128, 256]
    average_flips: false
  model/gan:
    _target_: '${pkg:models.gan.GAN}'
    noise_size: 64
    width: 32
  model/gpt:
    _target_: '${pkg:models.gpt.GPT}'
    layers: 4
    heads: 4
    width: 128
    dropout: 0.0
  model/mlp:
    _target_: '${pkg:models.mlp.MLP}'
    hidden: 128
    outputs: null
  model/resnet18:
    _target_: '${pkg:models.torchvision_model.TorchvisionModel}'
    name: resnet18
    weights: null
    outputs: null
  optimizer/adamw:
    _target_: torch.optim.AdamW
    lr: 0.001
    betas: [0.9, 0.999]
    weight_decay: 0.01
  optimizer/sgd:
    _target_: torch.optim.SGD
    lr: 0.05
    momentum: 0.9
    weight_decay: 0.0
  schedule/constant:
    _target_: '${pkg:engine.schedules.Schedule}'
    warmup_steps: 0
  schedule/cosine:
    _target_: '${pkg:engine.schedules.Cosine}'
    warmup_steps: 0
    final: 0.0
  schedule/linear:
    _target_: '${pkg:engine.schedules.Linear}'
    warmup_steps: 0
    final: 0.0
  schedule/plateau:
    _target_: '${pkg:engine.schedules.Plateau}'
    warmup_steps: 0
    monitor: val/loss
    mode: min
    patience: 2
    min_delta: 0.0
    cut: 0.5
  task/classify:
    _target_: '${pkg:tasks.classify.Classify}'
    label_smoothing: 0.0
    ema: null
    backbone_lr_scale: 1.0
  task/gan:
    _target_: '${pkg:tasks.gan.Adversarial}'
  task/language_model:
    _target_: '${pkg:tasks.language_model.LanguageModel}'
    sample_length: 200
  task/retrieval:
    _target_: '${pkg:tasks.retrieval.Retrieval}'
    temperature: 0.1
    ks: [1, 5]
  train:
    seed: 0
    run_dir: null
    resume: null
    init_from: null
    vars: {}
    data.batch_size: 128
    data.eval_batch_size: null
    data.num_workers: 0
    checkpoint.keep: 1
    checkpoint.monitor: null
    checkpoint.mode: null
    checkpoint.every: null
    checkpoint.interval: 5m
  trainer/default:
    gpus: auto
    nodes: auto
    device: auto
    max_epochs: 20
    max_steps: null
    max_time: null
    val_every: null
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
