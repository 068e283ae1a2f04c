_target_: ${pkg:engine.schedules.Plateau}
warmup_steps: 0  # the rate climbs to optimizer.lr over these
monitor: val/loss
mode: min        # min or max
patience: 2      # validations without a gain
min_delta: 0.0   # a smaller gain is none
cut: 0.5         # then the rate is multiplied by this
