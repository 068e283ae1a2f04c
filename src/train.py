"""Trains, then tests the best checkpoint: `python src/train.py [overrides]`."""

if not __package__:  # run as a script
    from bootstrap import adopt

    __package__ = adopt()

from .runner.cli.main import train

if __name__ == "__main__":
    train()
