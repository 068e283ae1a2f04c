"""Where metrics and media go: the terminal, the run folder and W&B."""
