"""`logger=tensorboard`."""
