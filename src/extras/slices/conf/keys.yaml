trainer:
  slices: null  # cut each batch into this many, for the same bits on up to that many ranks
