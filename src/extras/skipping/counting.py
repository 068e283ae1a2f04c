"""Keeps skipped steps out of the logged metrics, and ends a run that has skipped too many."""

from collections.abc import Mapping

from ...engine.skipped import Skipped, report
from ...utils.metrics import Mean, MetricAccumulator, Sum, numbers

SKIPPED = "/skipped"  # the name of a Sum that is 1 in a step that was undone


class WithoutSkippedSteps(MetricAccumulator):
    """It holds each step's metrics back, until it has read that step's verdict from the device."""

    def __init__(self, skipped: Skipped, limit: int) -> None:
        super().__init__()
        self.skipped, self.limit = skipped, limit
        self.held: list[tuple[int, Mapping[str, Mean | Sum]]] = []

    def add(self, step: int, metrics: Mapping[str, Mean | Sum]) -> None:
        self.held.append((step, metrics))

    def fetch(self) -> float:
        held, self.held = self.held, []
        verdicts = {step: metrics[SKIPPED].total for step, metrics in held if SKIPPED in metrics}
        is_bad = dict(zip(verdicts, numbers(verdicts.values()), strict=True))
        for step, metrics in held:
            if not (is_bad[step] or SKIPPED in metrics):
                super().add(step, metrics)
        for step in filter(is_bad.get, is_bad):
            self.skipped.steps.append(step)
            problem = f"The loss or a gradient is not finite at step {step}"
            report(problem, len(self.skipped.steps), "trainer.skip_nonfinite", self.limit)
        return super().fetch()
