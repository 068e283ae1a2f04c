kind: tensorboard  # event files go to RUN/tensorboard
