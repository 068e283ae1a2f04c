"""How samples become batches: order, splits, seeds and workers, and the data's record."""
