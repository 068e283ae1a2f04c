_target_: torch.optim.SGD
lr: 0.05           # the peak; the schedule scales it
momentum: 0.9      # as in torch's SGD
weight_decay: 0.0
