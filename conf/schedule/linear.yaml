_target_: ${pkg:engine.schedules.Linear}
warmup_steps: 0  # the rate climbs to optimizer.lr over these
final: 0.0       # the last rate, as a share of optimizer.lr
