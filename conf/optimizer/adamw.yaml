_target_: torch.optim.AdamW
lr: 1e-3             # the peak; the schedule scales it
betas: [0.9, 0.999]
weight_decay: 0.01
