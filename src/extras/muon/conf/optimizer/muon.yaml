# Muon for the hidden matrices, and AdamW for the rest.
_target_: ${pkg:extras.muon.muon}
lr: 1e-3            # the peak, for both; the schedule scales it
weight_decay: 0.01
momentum: 0.95      # Muon's
betas: [0.9, 0.95]  # AdamW's
