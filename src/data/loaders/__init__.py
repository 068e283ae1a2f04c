"""What the data sources share: splits that serve batches, and cutting a dataset into splits."""
