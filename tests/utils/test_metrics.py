"""Sums of metrics."""

from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from instep import Mean
from instep.utils.metrics import MetricAccumulator


@given(st.lists(st.floats(-1e30, 1e30), min_size=1), st.randoms())
def test_an_exact_sum_does_not_depend_on_the_order_or_on_a_resume(numbers, random):
    random.shuffle(numbers)
    sums = MetricAccumulator()
    for number in numbers:
        sums.add(1, {"x": Mean(number, 1)})
        if random.random() < 0.3:
            saved, sums = sums.all_gather_sums(), MetricAccumulator()
            sums.restore(saved)
    assert sums.all_reduce() == {"x": float(sum(map(Fraction, numbers))) / len(numbers)}
