# @package _global_
# python src/train.py sweep=halving halving.first_step=100 optimizer.lr=1e-4,1e-3,1e-2 seed=0,1
hydra:
  mode: MULTIRUN
