monitor: val/loss
mode: min       # min or max
patience: 3     # validations without a gain
min_delta: 0.0  # a smaller gain is none
