trainer:
  skip_nonfinite: 0  # how many steps with a NaN or infinite loss or gradient the whole run may skip
