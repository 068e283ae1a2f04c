"""What a config value may be. As an annotation, a rule checks a constructor's argument too."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class Rule:
    wanted: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.wanted} or {other.wanted}", lambda v: self.accepts(v) or other.accepts(v)
        )


def whole(least: int) -> Rule:
    return Rule(f"a whole number from {least} up", lambda v: type(v) is int and v >= least)


def number(wanted: str, test: Callable[[float], bool]) -> Rule:
    return Rule(wanted, lambda v: type(v) in (int, float) and math.isfinite(v) and test(v))


def one_of(*words: str) -> Rule:
    return Rule(" or ".join(words), lambda value: value in words)


def seconds(duration: str) -> float:
    """Reads `90s`, `45m`, `4h`, `2d` or `1h30m`."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return sum(float(amount) * units[unit] for amount, unit in re.findall(_PART, duration))


def usual_mode(monitor: str) -> str | None:
    """Whether a metric of this name is usually minimised or maximised, if its name says."""
    if re.search("loss|error", monitor):
        return "min"
    return "max" if re.search(_SCORES, monitor.lower().replace("_", " ")) else None


_SCORES = r"accuracy|recall|precision|f1|nmi|auc|auroc|\b(acc|r2|m?iou|dice|psnr|ssim|bleu)\b"
_PART = r"(\d+(?:\.\d+)?)([smhd])"

NULL = Rule("null", lambda value: value is None)
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("text", lambda value: isinstance(value, str) and value != "")
TEXTS = Rule("a list of texts", lambda v: isinstance(v, list) and all(map(TEXT.accepts, v)))
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number from 0 up", lambda value: value >= 0)
FRACTION = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
MODE = one_of("min", "max")
DURATION = Rule(
    "a duration with a unit (30s, 90m, 4h)",
    lambda v: isinstance(v, str) and bool(re.fullmatch(f"({_PART})+", v)) and seconds(v) > 0,
)

Count = Annotated[int, whole(1)]
Index = Annotated[int, whole(0)]
Fraction = Annotated[float, FRACTION]
Positive = Annotated[float, POSITIVE]
NotNegative = Annotated[float, NOT_NEGATIVE]
Mode = Annotated[str, MODE]
