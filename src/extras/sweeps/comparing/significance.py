"""Whether a difference between two settings is more than the luck of the seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    mean: float
    pairs: int
    # None if the pairs show no spread to judge by:
    low: float | None = None
    high: float | None = None
    p: float | None = None


def paired(ours: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Student's t-test on pairs, two-sided."""
    from scipy.stats import ttest_rel

    gaps = [one - other for one, other in zip(ours, baseline, strict=True)]
    mean = statistics.fmean(gaps)
    if max(gaps) - min(gaps) <= 1e-12 * max(map(abs, [*ours, *baseline])):  # all equal, or just one
        return Difference(mean, len(gaps))
    test = ttest_rel(ours, baseline)
    low, high = test.confidence_interval(CONFIDENCE)
    return Difference(mean, len(gaps), float(low), float(high), float(test.pvalue))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, which scipy lacks. The chance of any false finding stays at the level."""
    corrected, highest = list(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - place) * p_values[index])
        corrected[index] = min(1.0, highest)
    return corrected
