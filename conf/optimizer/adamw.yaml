_target_: torch.optim.AdamW
lr: 1e-3             # the peak; the schedule scales it
betas: [0.9, 0.999]  # as in torch
weight_decay: 0.01   # as in torch
