# Event files go to RUN/tensorboard.
_target_: ${pkg:extras.tensorboard.logger.TensorBoard}
