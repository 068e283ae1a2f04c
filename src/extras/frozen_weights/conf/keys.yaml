checkpoint:
  save_frozen: true  # false: leave out frozen weights that building the model gives anyway
