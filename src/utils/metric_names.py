"""What the name of a split, or of a metric such as `val_ood/loss`, says about it."""

import re

_SCORES = (
    r"accuracy|recall|precision|f1|nmi|auc|auroc|exact match"
    r"|\b(acc|r2|m?iou|dice|psnr|ssim|bleu)\b"
)


def split_of(name: str) -> str:
    return name.partition("/")[0]


def is_validation(name: str) -> bool:
    return split_of(name) == "val" or name.startswith("val_")


def is_test(name: str) -> bool:
    return split_of(name) == "test" or name.startswith("test_")


def is_further_training(split: str) -> bool:
    """A set that is trained on beside `train`."""
    return split.startswith("train_")


def is_held_out(name: str) -> bool:
    return is_validation(name) or is_test(name)


def usual_mode(monitor: str) -> str | None:
    """Whether a metric of this name is usually minimised or maximised, if its name says."""
    # The split's name says nothing: val_error_free/accuracy is still an accuracy.
    metric = monitor.split("/", 1)[-1]
    if re.search("loss|error", metric):
        return "min"
    if re.search(_SCORES, metric.lower().replace("_", " ")):
        return "max"
    return None
