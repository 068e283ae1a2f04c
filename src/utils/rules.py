"""Types for config values. Where one annotates a key or an argument, the value is checked."""

import re
from enum import Enum
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field

_PART = r"(\d+(?:\.\d+)?)([smhd])"


def seconds(duration: object) -> float:
    """Reads `90s`, `45m`, `4h`, `2d` or `1h30m`."""
    if not (isinstance(duration, str) and re.fullmatch(f"({_PART})+", duration)):
        raise ValueError(f"{duration!r} is not a duration")
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return sum(float(amount) * units[unit] for amount, unit in re.findall(_PART, duration))


Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Name = Annotated[str, Field(min_length=1)]
Mode = Annotated[str, Field(pattern="^(min|max)$", description="min or max")]
# Text such as `90m` in the config, and seconds in the typed object.
Duration = Annotated[
    float,
    Field(gt=0, description="a duration with a unit (30s, 90m, 4h)"),
    BeforeValidator(seconds),
]


class OnResume(Enum):
    """What happens when a key has another value than in the run that is resumed."""

    APPLIED = "applied"  # the default
    EXTENDS = "applied, to a finished run too"
    SAME_DATA = "applied if the data is the same"
    REFUSED = "refused"  # it would be another experiment


T = TypeVar("T")
Free = Annotated[T, OnResume.APPLIED]
Extends = Annotated[T, OnResume.EXTENDS]
Movable = Annotated[T, OnResume.SAME_DATA]
Fixed = Annotated[T, OnResume.REFUSED]
