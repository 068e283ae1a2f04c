"""What every rank does once it has met the others: train, evaluate or check the cluster."""
