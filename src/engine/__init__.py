"""The training loop and the contracts that it runs on. Start with `loop.py`."""
