"""Scores a checkpoint and writes its predictions: `python src/eval.py ckpt=RUN_OR_FILE`."""

if not __package__:  # run as a script
    from bootstrap import adopt

    __package__ = adopt()

from .runner.cli.main import evaluate

if __name__ == "__main__":
    evaluate()
