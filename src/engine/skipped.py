"""What a run has passed over, and how much it may."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..utils import distributed
from ..utils.errors import RunFailed
from ..utils.logging.console import warn
from .data import Batch, Incomplete


@dataclass
class Skipped:
    """Every rank adds the same entries, so all of them reach a limit together."""

    sample_limit: int
    steps: list[int] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)  # each counts once, in however many epochs
    unshared: dict[str, str] = field(default_factory=dict)  # what only this rank knows so far

    def note(self, batches: list[Batch]) -> None:
        """Notes the samples that a step's batches lack."""
        for batch in batches:
            if isinstance(batch, Incomplete):
                self.unshared |= batch.unreadable_in("train")

    def agree(self) -> None:
        """A collective, if samples may be skipped."""
        own, self.unshared = self.unshared, {}
        ranks = distributed.all_gather_object(own) if self.sample_limit else []
        self.add({name: error for each in ranks for name, error in each.items()})

    def add(self, unreadable: Mapping[str, str]) -> None:
        """`unreadable` has each sample's name, with its error."""
        for name in sorted(unreadable.keys() - set(self.samples)) if unreadable else ():
            self.samples.append(name)
            problem = f"{name} cannot be read ({unreadable[name]})"
            report(problem, len(self.samples), "data.skip_unreadable", self.sample_limit)

    def listed(self) -> dict[str, list]:
        return {"steps": self.steps, "samples": self.samples}


def report(problem: str, count: int, key: str, limit: int) -> None:
    if count > limit:
        raise RunFailed(
            f"{problem}. That makes {count}, and {key} allows {limit}. Mend the cause, or raise "
            "that limit. Then start the run again: it goes on from its last checkpoint."
        )
    warn(f"{problem}, so it was skipped. That makes {count} of the {limit} that {key} allows.")
