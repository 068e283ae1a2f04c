trainer:
  recompute: false  # activation checkpointing: less memory, for a third more arithmetic
