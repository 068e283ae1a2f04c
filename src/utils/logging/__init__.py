"""Where metrics and media go: the terminal, the run folder, W&B and TensorBoard."""
