# Later entries win. early_stop is absent on purpose: that is what lets +early_stop=loss work.
defaults:
  - extras  # the keys that the folders in src/extras/ add
  - _self_
  - data: sample
  - model: cnn
  - task: classify
  - optimizer: adamw
  - schedule: cosine
  - trainer: default
  - callbacks: null
  - logger: wandb
  - launcher: local
  - optional local: default
  - experiment: null
  - debug: null
  - sweep: null  # extras/sweeps

seed: 0          # weights, sample order, augmentation and dropout follow from it; the splits do not
run_dir: null    # null: a new folder under runs/. The same command on the same folder continues it
resume: null     # a run's folder, to continue it; or a checkpoint, to branch into a new run_dir
init_from: null  # a run's folder or a checkpoint: start a new run from the weights that fit
init_part: null  # the attribute of that run's task to start from, such as teacher; null: model
trust: false     # true: a stored run may call any _target_. It is never taken from that run
callbacks: {}    # code to run every so many steps, each as NAME: {_target_, every}
vars: {}         # your own values, to interpolate as ${vars.NAME}

data:
  batch_size: 128        # of all ranks together
  eval_batch_size: null  # on one rank, and never split; null: batch_size, but at most 128
  num_workers: 0         # loader processes for each rank; data on the device needs none
  skip_unreadable: 0     # how many samples that raise an error the whole run may leave out

checkpoint:
  keep: 1           # how many of the best to keep; of two equal scores, the earlier wins
  keep_every: null  # also keep a step_N.pt for good, every so many steps
  monitor: null     # the metric that chooses the best; null: early stopping's, or val/loss
  mode: null        # min or max; null: early stopping's, or min. A name such as val/r2 needs it
  every: null       # also save every so many steps
  interval: 5m      # also save when this much time has passed

launcher:
  restarts: 0  # how often a job that died or hung starts again by itself, from its last checkpoint

hydra:
  help:
    template: |
      Trains a model, then tests its best checkpoint.

      Examples:
        python src/train.py trainer.gpus=8 +early_stop=loss
        python src/train.py data=image_folder data.root=photos model=resnet18
        python src/train.py resume=runs/NAME trainer.max_epochs=40
        python src/train.py launcher=slurm trainer.nodes=2 trainer.gpus=8 launcher.time=4h

      Flags:
        -m                run every combination of values, as in seed=0,1,2 (extras/sweeps)
        --check           test the ranks, the network and the run folder (extras/check)
        --cfg job         print the config, and train nothing
        --config-dir DIR  also find configs and modules in DIR

      Groups, chosen as group=option (early stopping as +early_stop=option):

      $APP_CONFIG_GROUPS
      docs/config.md explains every key.
