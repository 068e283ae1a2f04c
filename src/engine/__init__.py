"""The training loop and the contracts that it runs on. Read `loop.py`, then `step.py`."""
