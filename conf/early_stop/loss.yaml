monitor: val/loss  # any metric of a validation set
mode: min          # min or max: which is better
patience: 3        # validations in a row without a gain
min_delta: 0.0     # a gain must be larger than this
