# Warm-up, stable, decay.
_target_: ${pkg:engine.schedules.WarmupStableDecay}
warmup_steps: 0      # the rate climbs to optimizer.lr over these
decay_fraction: 0.2  # the rate falls during this last share of the steps after the warm-up
final: 0.0           # the last rate, as a share of optimizer.lr
