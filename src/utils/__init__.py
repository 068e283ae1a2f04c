"""Plumbing for the engine: collectives, metrics, files, logging, signals and seeds."""
