"""Data sources: a module or a folder for each. src/loading/ turns their samples into batches."""
