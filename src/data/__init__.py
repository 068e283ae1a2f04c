"""Data sources: a module or a folder for each. loaders/ has the machinery that they share."""
