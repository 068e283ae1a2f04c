"""Looks inside Python objects, to see what has changed in them, to undo that, or to save it."""
