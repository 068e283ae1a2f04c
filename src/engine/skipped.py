"""The steps and samples that a run has passed over, and how many it may."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..utils import distributed
from ..utils.errors import RunFailed
from ..utils.logging.console import warn
from .data import Batch, Incomplete


@dataclass
class Skipped:
    """Every rank adds the same entries, so all of them reach a limit together."""

    step_limit: int = 0
    sample_limit: int = 0
    steps: list[int] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)  # each counts once, in however many epochs
    unshared: dict[str, str] = field(default_factory=dict)  # what only this rank knows so far

    def noting(self, batches: list[Batch]) -> list[Batch]:
        """Notes the samples that a step's batches lack, and passes the batches on."""
        for batch in batches:
            if isinstance(batch, Incomplete):
                self.unshared |= batch.unreadable_in("train")
        return batches

    def agree(self, steps: Iterable[int]) -> None:
        """A collective, if samples may be skipped. All ranks know the same `steps` already."""
        own, self.unshared = self.unshared, {}
        ranks = distributed.all_gather_object(own) if self.sample_limit else []
        self.add(steps, {name: error for each in ranks for name, error in each.items()})

    def add(self, steps: Iterable[int], unreadable: Mapping[str, str]) -> None:
        """`unreadable` has each sample's name, with its error."""
        for step in steps:
            self.steps.append(step)
            problem = f"The loss or a gradient is not finite at step {step}"
            _report(problem, len(self.steps), "trainer.skip_nonfinite", self.step_limit)
        for name in sorted(unreadable.keys() - set(self.samples)) if unreadable else ():
            self.samples.append(name)
            problem = f"{name} cannot be read ({unreadable[name]})"
            _report(problem, len(self.samples), "data.skip_unreadable", self.sample_limit)

    def listed(self) -> dict[str, list]:
        return {"steps": self.steps, "samples": self.samples}


def _report(problem: str, count: int, key: str, limit: int) -> None:
    if count > limit:
        raise RunFailed(
            f"{problem}. That makes {count}, and {key} allows {limit}. Mend the cause, or raise "
            "that limit. Then start the run again: it goes on from its last checkpoint."
        )
    warn(f"{problem}, so it was skipped. That makes {count} of the {limit} that {key} allows.")
