"""Losses and metrics. To write a task, copy the nearest one: see docs/extending.md."""
