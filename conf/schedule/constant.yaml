_target_: ${pkg:engine.schedules.Schedule}
warmup_steps: 0  # the rate climbs to optimizer.lr over these
