"""Datasets, and the splits that serve them to the engine."""
