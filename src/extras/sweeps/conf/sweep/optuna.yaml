# @package _global_
# python src/train.py sweep=optuna 'optimizer.lr=tag(log, interval(1e-4, 1e-2))'
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1  # trials that it proposes at once; 1: as many as launcher.parallel runs
    sampler:
      seed: 0  # the same command proposes the same trials, which is how a search resumes
      n_startup_trials: 5  # random ones
